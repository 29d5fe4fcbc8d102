//! One client's DMA: splits copies to the device's limits, queues them, and imports the memory that they name.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, OnceLock};

use outboard_proto::REQUEST_SLOTS;
use slab::Slab;
use zerocopy::{FromZeros, IntoBytes};

use super::mailbox::{self, DirectoryEntry, MAX_REGIONS};
use super::raw::{Dma, MemoryMap, OpenDevice};
use crate::Mapping;
use crate::direct::{DirectKey, KeyDomain, KeyMaker};
use crate::link::word::{load_bytes, words};
use crate::link::{CopyRequest, Direction, LinkError};
use outboard_proto::WorkRequestId;

/// Memory of the card that DMA can reach. The map is dropped before the mapping.
pub struct CardMemory {
    map: MemoryMap,
    pub mapping: Arc<Mapping>,
}

impl CardMemory {
    #[allow(unsafe_code)]
    pub fn new(device: &Arc<OpenDevice>, mapping: Arc<Mapping>) -> io::Result<Self> {
        // SAFETY: the mapping is kept beside the map.
        Ok(Self { map: unsafe { MemoryMap::local(device, mapping.span()) }?, mapping })
    }
}

/// What a copy is for.
#[derive(Clone, Copy)]
pub enum CopyPurpose {
    /// Between the pool and the buffer with `key`. All the others are between the mailbox and its mirror.
    Data { key: u32, id: WorkRequestId },
    /// The body of this slot's completion.
    Body(u16),
    /// A completion's word.
    Word,
    /// The write of the mailbox's `received` count.
    Received,
    /// The read of the mailbox's `posted` count.
    Posted,
    /// This many entries of the ring.
    Ring(u64),
    /// The directory's entry for this key.
    DirectoryEntry(u32),
}

/// One copy, which takes several DMA tasks if it is long.
struct DmaCopy {
    purpose: CopyPurpose,
    direction: Direction,
    /// The addresses and the length of what has not been submitted.
    host: u64,
    local: u64,
    left: u64,
    /// The tasks that have been submitted and have not finished.
    tasks: u32,
}

/// A buffer that the host has exported, and the number of DMA tasks that are using it.
struct Import {
    key: u32,
    map: MemoryMap,
    tasks: u32,
    /// What it was imported from. Each fabric imports that again on its own device, for a key of the direct path.
    export: Arc<[u8]>,
    direct_keys: Vec<Arc<DirectKey>>,
}

/// The test that shows whether direct keys reach one client's memory. It uses the client's mailbox.
struct SelfTest {
    export: Vec<u8>,
    mailbox_address: u64,
    /// Why the test has failed, if it has, once it has run.
    failure: OnceLock<Option<String>>,
}

impl SelfTest {
    /// Runs the test the first time, and afterwards repeats its result.
    fn require(&self, domain: &dyn KeyDomain) -> io::Result<()> {
        let failure = self.failure.get_or_init(|| {
            let address = self.mailbox_address.wrapping_add(mailbox::SELF_TEST as u64);
            let pattern = mailbox::test_pattern(self.mailbox_address);
            let error = domain.import(&self.export).and_then(|grant| domain.test(&grant, address, &pattern)).err()?;
            let causes = "the card cannot do it, or the client's library is of the first release";
            tracing::warn!(%error, "the direct path has failed its self-test with a client, which is staged; {causes}");
            Some(format!("the self-test has failed: {error}"))
        });
        failure.as_deref().map_or(Ok(()), |failure| Err(io::Error::other(failure)))
    }
}

pub struct DmaQueue {
    /// Dropped before the maps that its copies use.
    dma: Dma,
    mailbox: MemoryMap,
    mailbox_address: u64,
    self_test: Arc<SelfTest>,
    /// The card's copy of the mailbox, with room for one directory entry.
    pub mirror: CardMemory,
    pool: Arc<CardMemory>,
    /// By index in the directory.
    imports: Vec<Option<Import>>,
    /// Whether data copies wait for the directory entry of the buffer that the first of them names.
    awaits_directory_entry: bool,
    open: Slab<DmaCopy>,
    /// The copies that have bytes left to submit. Those of the mailbox go first, so that no completion waits behind
    /// data.
    mailbox_copies: VecDeque<usize>,
    data_copies: VecDeque<usize>,
    device: Arc<OpenDevice>,
}

fn unreachable_memory(error: io::Error) -> LinkError {
    LinkError::Broken(format!("the client has exited, or named memory that it has not exported: {error}"))
}

impl DmaQueue {
    pub fn new(
        device: &Arc<OpenDevice>,
        pool: Arc<CardMemory>,
        mailbox_address: u64,
        export: &[u8],
    ) -> io::Result<Self> {
        Ok(Self {
            mailbox: MemoryMap::import(device, export)?,
            mailbox_address,
            self_test: Arc::new(SelfTest {
                export: export.into(),
                mailbox_address,
                failure: OnceLock::new(),
            }),
            mirror: CardMemory::new(device, Arc::new(Mapping::private(mailbox::directory_entry(1))?))?,
            dma: Dma::new(device)?,
            pool,
            imports: Vec::new(),
            awaits_directory_entry: false,
            open: Slab::with_capacity(REQUEST_SLOTS),
            mailbox_copies: VecDeque::with_capacity(REQUEST_SLOTS),
            data_copies: VecDeque::with_capacity(REQUEST_SLOTS),
            device: device.clone(),
        })
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    /// Queues a copy between `bytes` at `offset` in the mailbox and their place in the mirror.
    pub fn copy_mailbox(&mut self, purpose: CopyPurpose, direction: Direction, offset: usize, bytes: usize) {
        let mirrored = if matches!(purpose, CopyPurpose::DirectoryEntry(_)) {
            mailbox::directory_entry(0)
        } else {
            offset
        };
        let local = (self.mirror.mapping.span().start().expose_provenance() + mirrored) as u64;
        let host = self.mailbox_address.wrapping_add(offset as u64);
        let copy = DmaCopy { purpose, direction, host, local, left: bytes as u64, tasks: 0 };
        self.mailbox_copies.push_back(self.open.insert(copy));
    }

    /// Queues a copy between the pool and a buffer of the host.
    pub fn copy_data(&mut self, CopyRequest { direction, host, local, id }: CopyRequest) {
        let (purpose, local) =
            (CopyPurpose::Data { key: host.key, id }, local.start().expose_provenance() as u64);
        let copy = DmaCopy { purpose, direction, host: host.address, local, left: host.bytes, tasks: 0 };
        self.data_copies.push_back(self.open.insert(copy));
    }

    /// The direct key of the buffer with `key`, once a copy has imported that buffer.
    pub fn direct_key(&mut self, key: u32, maker: &KeyMaker) -> Option<Arc<DirectKey>> {
        let import = self
            .imports
            .get_mut((key % MAX_REGIONS) as usize)?
            .as_mut()
            .filter(|import| import.key == key)?;
        if !import.direct_keys.iter().any(|made| maker.has_made(made)) {
            let (export, self_test) = (import.export.clone(), self.self_test.clone());
            import.direct_keys.push(
                maker.make(move |domain| self_test.require(domain).and_then(|()| domain.import(&export))),
            );
        }
        import.direct_keys.iter().find(|made| maker.has_made(made)).cloned()
    }

    /// Submits what the device has room for. After an error this must only be dropped.
    #[inline]
    #[allow(unsafe_code)]
    pub fn submit(&mut self) -> Result<(), LinkError> {
        while self.dma.has_room()
            && let Some(&tag) = self
                .mailbox_copies
                .front()
                .or(self.data_copies.front().filter(|_| !self.awaits_directory_entry))
        {
            let copy = &mut self.open[tag];
            let (host, local, queue) = match copy.purpose {
                CopyPurpose::Data { key, .. } => match self.imports.get_mut((key % MAX_REGIONS) as usize) {
                    Some(Some(import)) if import.key == key => {
                        import.tasks += 1;
                        (&import.map, &self.pool.map, &mut self.data_copies)
                    }
                    _ => {
                        let offset = mailbox::directory_entry(key % MAX_REGIONS);
                        self.copy_mailbox(
                            CopyPurpose::DirectoryEntry(key),
                            Direction::Fetch,
                            offset,
                            size_of::<DirectoryEntry>(),
                        );
                        self.awaits_directory_entry = true;
                        continue;
                    }
                },
                _ => (&self.mailbox, &self.mirror.map, &mut self.mailbox_copies),
            };
            let (host, local) = ((host, copy.host), (local, copy.local));
            let (from, to) = if copy.direction == Direction::Fetch { (host, local) } else { (local, host) };
            let bytes = copy.left.min(self.dma.max_copy_bytes);
            // SAFETY: an import is replaced only when it has no task, and the other maps outlive `self.dma`. Only the
            // driver's thread submits copies. The mirror is accessed only by atomics, and a `CopyRequest` promises that
            // its part of the pool is left alone.
            unsafe { self.dma.submit(from, to, bytes as usize, tag as u64) }.map_err(unreachable_memory)?;
            (copy.host, copy.local) = (copy.host.wrapping_add(bytes), copy.local + bytes);
            (copy.left, copy.tasks) = (copy.left - bytes, copy.tasks + 1);
            if copy.left == 0 {
                queue.pop_front();
            }
        }
        Ok(())
    }

    /// The purpose of a copy that has finished, if there is one. After an error this must only be dropped.
    #[inline]
    pub fn next_finished(&mut self) -> Result<Option<CopyPurpose>, LinkError> {
        while let Some((tag, outcome)) = self.dma.next_finished() {
            let copy = &mut self.open[tag as usize];
            copy.tasks -= 1;
            match copy.purpose {
                CopyPurpose::Data { key, .. } => {
                    outcome.map_err(unreachable_memory)?;
                    self.imports[(key % MAX_REGIONS) as usize].as_mut().expect("it has a task").tasks -= 1;
                }
                // The mailbox is exported for as long as the client lives, so a failure means that it has gone.
                _ => outcome.map_err(|_| LinkError::Closed)?,
            }
            if (copy.left, copy.tasks) == (0, 0) {
                match self.open.remove(tag as usize).purpose {
                    CopyPurpose::DirectoryEntry(key) => self.import(key).map_err(unreachable_memory)?,
                    purpose => return Ok(Some(purpose)),
                }
            }
        }
        Ok(None)
    }

    #[cold]
    fn import(&mut self, key: u32) -> io::Result<()> {
        let (mut directory_entry, index) = (DirectoryEntry::new_zeroed(), (key % MAX_REGIONS) as usize);
        load_bytes(
            words(&self.mirror.mapping, mailbox::directory_entry(0), size_of::<DirectoryEntry>()),
            directory_entry.as_mut_bytes(),
        );
        self.imports.resize_with(self.imports.len().max(index + 1), || None);
        let is_free = self.imports[index].as_ref().is_none_or(|earlier| earlier.tasks == 0);
        let export = directory_entry
            .export
            .get(..directory_entry.len as usize)
            .filter(|_| directory_entry.key == key && is_free);
        let export = export.ok_or_else(|| io::Error::other("its directory has no such key"))?;
        let map = MemoryMap::import(&self.device, export)?;
        self.imports[index] =
            Some(Import { key, map, tasks: 0, export: export.into(), direct_keys: Vec::new() });
        self.awaits_directory_entry = false;
        Ok(())
    }
}
