//! Turns the node stage's locations into addresses, and copies and reduces through them.
//!
//! Another rank may write to any of this memory but the private buffers, so no reference to it is ever formed.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};

use arrayvec::ArrayVec;
use outboard_engine::LocalRank;
use outboard_engine::node_stage::{
    Area, InputName, LANES, Lane, Location, MemoryError, PRIVATE_BUFFERS, StageLimits, StageMemory,
};
use outboard_kernels::{Isa, MAX_INPUTS, NON_TEMPORAL_BYTES, Reduction};
use outboard_transport::allocator::{Allocator, FileWindows};
use outboard_transport::link::MemoryQuota;
use outboard_transport::local_peer::{PeerProcess, SparseFile};
use outboard_transport::{Mapping, Span};
use rustix::io::Errno;

use crate::team::TeamState;
use crate::{RawBuffer, lock};

/// The distance between two areas in the team's file. The board comes before the first.
const AREA_STRIDE: u64 = 1 << 40;
/// An area is mapped from its start, for a power of two of bytes that is at least this.
const SMALLEST_WINDOW: usize = 2 << 20;
/// The private buffers are a chunk long and a little more apart, so that they do not compete for the same cache sets.
const PRIVATE_STRIDE: usize = StageLimits::DEFAULT.chunk_bytes as usize + 320;

/// The windows on the library memory of other ranks, by the inode number of their file. The teams of a context share
/// them, so that it holds one descriptor for each peer.
pub(crate) type PeerFiles = Arc<Mutex<HashMap<u64, Weak<Mutex<FileWindows>>>>>;

struct Peer {
    process: PeerProcess,
    file: Option<(u64, Arc<Mutex<FileWindows>>)>,
}

#[derive(Default)]
struct Window {
    mapping: Option<Arc<Mapping>>,
    /// The whole mapping, registered with the agent.
    registered: Option<RawBuffer>,
}

/// What one rank has mapped for one team.
pub(super) struct TeamMemory {
    file: SparseFile,
    local: LocalRank,
    peers: Vec<Peer>,
    peer_files: PeerFiles,
    windows: Vec<Window>,
    /// The protocol's private buffers, and then one for each input of a kernel that has to be read from a peer first.
    private: Option<Arc<Mapping>>,
}

/// Some bytes that can be loaded and stored, and what keeps them mapped.
type Mapped = (Span, Option<Arc<Mapping>>);

/// How the other ranks find `input`, and whether they can map it.
pub(super) fn name_of(input: Span) -> (InputName, bool) {
    let address = input.start().addr() as u64;
    match Allocator::global().locate(input) {
        Some(at) => ([address, at.file_id, at.fd as u64, at.offset], true),
        None => ([address, 0, 0, 0], false),
    }
}

impl TeamMemory {
    pub fn new(file: SparseFile, peers: Vec<PeerProcess>, local: LocalRank, peer_files: PeerFiles) -> Self {
        let windows = std::iter::repeat_with(Window::default).take(LANES * (2 + 2 * peers.len())).collect();
        let peers = peers.into_iter().map(|process| Peer { process, file: None }).collect();
        Self { file, local, peers, peer_files, windows, private: None }
    }

    /// The window on an area, which it first grows to `bytes`.
    fn window(&mut self, lane: Lane, area: Area, bytes: usize) -> io::Result<(&mut Window, Arc<Mapping>)> {
        let position = match area {
            Area::Combined => 0,
            Area::Result => 1,
            Area::Saved(owner) => 2 + 2 * owner.index(),
            Area::Slots(owner) => 3 + 2 * owner.index(),
        };
        let index = position * LANES + lane.index();
        let window = &mut self.windows[index];
        if let Some(mapping) = window.mapping.clone().filter(|mapping| mapping.span().len() >= bytes) {
            return Ok((window, mapping));
        } else if bytes as u64 > AREA_STRIDE {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let bytes = bytes.next_power_of_two().max(SMALLEST_WINDOW);
        let mapping = Arc::new(self.file.map((index as u64 + 1) * AREA_STRIDE, bytes)?);
        *window = Window { mapping: Some(mapping.clone()), registered: None };
        Ok((window, mapping))
    }

    /// The first `bytes` of an area, as a buffer that the agent reaches where it is.
    pub fn for_agent(
        &mut self,
        team: &TeamState,
        lane: Lane,
        area: Area,
        bytes: u64,
    ) -> crate::Result<RawBuffer> {
        let (window, mapping) = self
            .window(lane, area, bytes as usize)
            .map_err(crate::Error::system("map the team's scratch"))?;
        let whole = match &window.registered {
            Some(whole) => whole,
            None => window.registered.insert(RawBuffer::registered(&team.context, &team.session, mapping)?),
        };
        Ok(whole.part(0, bytes)?)
    }

    fn private(&mut self, index: usize, bytes: usize) -> io::Result<Mapped> {
        let mapping = match &self.private {
            Some(mapping) => mapping,
            None => {
                self.private.insert(Mapping::private((PRIVATE_BUFFERS + MAX_INPUTS) * PRIVATE_STRIDE)?.into())
            }
        };
        let buffer =
            mapping.span().get(index * PRIVATE_STRIDE, PRIVATE_STRIDE).and_then(|all| all.get(0, bytes));
        Ok((buffer.expect("a step moves at most one chunk"), None))
    }

    /// Maps some bytes of a peer's library memory.
    fn map_peer(&mut self, owner: LocalRank, name: InputName, offset: u64, bytes: usize) -> Option<Mapped> {
        let ([_, inode, fd, start], peer) = (name, &mut self.peers[owner.index()]);
        if peer.file.as_ref().is_none_or(|(known, _)| *known != inode) {
            let mut files = lock(&self.peer_files);
            files.retain(|_, windows| windows.strong_count() > 0);
            let windows = match files.get(&inode).and_then(Weak::upgrade) {
                Some(windows) => windows,
                None => {
                    let file = peer.process.open_file(fd as i32, inode).ok()?;
                    let unlimited = MemoryQuota { bytes: u64::MAX, regions: u32::MAX };
                    Arc::new(Mutex::new(FileWindows::new(file, unlimited).ok()?))
                }
            };
            files.insert(inode, Arc::downgrade(&windows));
            peer.file = Some((inode, windows));
        }
        let (span, mapping) =
            lock(&peer.file.as_ref()?.1).span(start.checked_add(offset)?, bytes as u64).ok()?;
        Some((span, Some(mapping)))
    }
}

/// The memory of one call.
#[derive(Clone, Copy)]
pub(super) struct CallBuffers {
    input: Span,
    output: Span,
    is_non_temporal: bool,
}

impl CallBuffers {
    /// # Safety
    /// While a [`CallMemory`] with these buffers is used, `input` must be readable and `output` writable.
    pub unsafe fn new(input: Span, output: Span, in_place: bool) -> Self {
        Self { input, output, is_non_temporal: !in_place && output.len() as u64 >= NON_TEMPORAL_BYTES }
    }
}

/// One rank's access to the memory of one collective.
pub(super) struct CallMemory<'a> {
    pub team: &'a mut TeamMemory,
    pub lane: Lane,
    pub buffers: CallBuffers,
}

/// Where some bytes can be read.
enum Source {
    Mapped(Mapped),
    /// At this address of a peer, by a system call.
    Peer(LocalRank, u64),
}

impl CallMemory<'_> {
    fn resolve(&mut self, location: Location, bytes: usize) -> Result<Source, MemoryError> {
        let own = |buffer: Span, offset: u64| buffer.get(offset as usize, bytes).map(|span| (span, None));
        let mapped = match location {
            Location::Input { owner, offset, .. } if owner == self.team.local => {
                own(self.buffers.input, offset)
            }
            Location::Input { owner, name: name @ [address, inode, ..], offset } => {
                let mapped = (inode != 0).then(|| self.team.map_peer(owner, name, offset, bytes)).flatten();
                return Ok(mapped.map_or(Source::Peer(owner, address.wrapping_add(offset)), Source::Mapped));
            }
            Location::Output { offset } => own(self.buffers.output, offset),
            Location::Scratch { area, offset } => {
                let window = self.team.window(self.lane, area, (offset as usize).saturating_add(bytes)).ok();
                window.and_then(|(_, mapping)| {
                    Some((mapping.span().get(offset as usize, bytes)?, Some(mapping)))
                })
            }
            Location::Private(index) => self.team.private(index, bytes).ok(),
        };
        mapped.map(Source::Mapped).ok_or(MemoryError::Unreachable(self.team.local))
    }

    /// Resolves memory that this rank may write, which is never a peer's input.
    fn destination(&mut self, location: Location, bytes: usize) -> Result<Mapped, MemoryError> {
        match (location, self.resolve(location, bytes)?) {
            (Location::Input { .. }, _) | (_, Source::Peer(..)) => unreachable!("an input is only read"),
            (_, Source::Mapped(mapped)) => Ok(mapped),
        }
    }

    fn read_peer(&self, owner: LocalRank, address: u64, into: &Mapped) -> Result<(), MemoryError> {
        // SAFETY: `into` is a destination or a private buffer, so it is mapped and writable.
        unsafe { self.team.peers[owner.index()].process.read(address, into.0) }.map_err(|error| match error {
            Errno::SRCH => MemoryError::Died(owner),
            _ => MemoryError::Unreachable(owner),
        })
    }

    fn is_non_temporal(&self, output: Location) -> bool {
        self.buffers.is_non_temporal && matches!(output, Location::Output { .. })
    }
}

impl StageMemory for CallMemory<'_> {
    fn copy(&mut self, from: Location, to: Location, bytes: u32) -> Result<(), MemoryError> {
        let into = self.destination(to, bytes as usize)?;
        match self.resolve(from, bytes as usize)? {
            Source::Peer(owner, address) => return self.read_peer(owner, address, &into),
            Source::Mapped((span, _)) if span.start() == into.0.start() => {}
            Source::Mapped(_) if self.is_non_temporal(to) => {
                return self.reduce(&Reduction::COPY, &[from], to, bytes);
            }
            // SAFETY: both spans are mapped and `bytes` long, and this kind of copy allows them to overlap.
            Source::Mapped((span, _mapping)) => unsafe {
                outboard_kernels::copy(span.start(), into.0.start(), span.len())
            },
        }
        Ok(())
    }

    fn reduce(
        &mut self,
        how: &Reduction,
        inputs: &[Location],
        output: Location,
        elements: u32,
    ) -> Result<(), MemoryError> {
        let elements = elements as usize;
        let mut mapped: ArrayVec<Mapped, MAX_INPUTS> = ArrayVec::new();
        for (index, &input) in inputs.iter().enumerate() {
            let bytes = elements * how.input_bytes(index);
            mapped.push(match self.resolve(input, bytes)? {
                Source::Mapped(mapped) => mapped,
                Source::Peer(owner, address) => {
                    let buffer = self.team.private(PRIVATE_BUFFERS + index, bytes);
                    let buffer = buffer.map_err(|_| MemoryError::Unreachable(self.team.local))?;
                    self.read_peer(owner, address, &buffer).map(|()| buffer)?
                }
            });
        }
        let (into, _mapping) = self.destination(output, elements * how.output_bytes())?;
        let starts: ArrayVec<_, MAX_INPUTS> =
            mapped.iter().map(|(span, _)| span.start().cast_const()).collect();
        // SAFETY: each span is mapped and holds `elements` elements of its form. The protocol lets an output overlap an
        // input only if both are the accumulator, since it folds in place through a private buffer.
        unsafe {
            Isa::chosen().reduce_as(self.is_non_temporal(output), how, &starts, &[into.start()], elements)
        };
        Ok(())
    }
}
