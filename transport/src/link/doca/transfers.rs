//! One client's DMA: splits copies to the device's limits, queues them, and imports the memory that they name.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use outboard_proto::REQUEST_SLOTS;
use slab::Slab;
use zerocopy::{FromZeros, IntoBytes};

use super::mailbox::{self, Listing, MAX_REGIONS};
use super::raw::{Device, Dma, Map};
use crate::Mapping;
use crate::link::word::{load_bytes, words};
use crate::link::{CopyRequest, Direction, LinkError};
use crate::transfer_id::TransferId;

/// Memory of the card. The map is dropped first.
pub struct Local {
    map: Map,
    pub mapping: Arc<Mapping>,
}

impl Local {
    #[allow(unsafe_code)]
    pub fn new(device: &Arc<Device>, mapping: Arc<Mapping>) -> io::Result<Self> {
        // SAFETY: the mapping is kept beside the map.
        Ok(Self { map: unsafe { Map::local(device, mapping.span()) }?, mapping })
    }
}

/// What a transfer is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// Between the pool and the buffer with `key`. All the others are between the mailbox and its mirror.
    Data {
        key: u32,
        id: TransferId,
    },
    /// The body of this slot's completion.
    Body(u16),
    /// A completion's word.
    Word,
    Heard,
    Posted,
    /// This many entries of the ring.
    Ring(u64),
    /// The directory's entry for this key.
    Listing(u32),
}

struct Transfer {
    purpose: Purpose,
    direction: Direction,
    /// The addresses and the length of what has not been submitted.
    host: u64,
    local: u64,
    left: u64,
    tasks: u32,
}

struct Import {
    key: u32,
    map: Map,
    tasks: u32,
}

pub struct Transfers {
    /// Dropped before the maps that its copies use.
    dma: Dma,
    mailbox: Map,
    mailbox_address: u64,
    /// The card's copy of the mailbox, with room for one listing.
    pub mirror: Local,
    pool: Arc<Local>,
    /// By index in the directory.
    imports: Vec<Option<Import>>,
    awaits_listing: bool,
    open: Slab<Transfer>,
    /// Those that have bytes left. The mailbox's go first, so that no completion waits behind data.
    mail: VecDeque<usize>,
    data: VecDeque<usize>,
    device: Arc<Device>,
}

fn unreachable_memory(error: io::Error) -> LinkError {
    LinkError::Broken(format!("the client has exited, or named memory that it has not exported: {error}"))
}

impl Transfers {
    pub fn new(
        device: &Arc<Device>,
        pool: Arc<Local>,
        mailbox_address: u64,
        export: &[u8],
    ) -> io::Result<Self> {
        Ok(Self {
            mailbox: Map::import(device, export)?,
            mailbox_address,
            mirror: Local::new(device, Arc::new(Mapping::private(mailbox::listing(1))?))?,
            dma: Dma::new(device)?,
            pool,
            imports: Vec::new(),
            awaits_listing: false,
            open: Slab::with_capacity(REQUEST_SLOTS),
            mail: VecDeque::with_capacity(REQUEST_SLOTS),
            data: VecDeque::with_capacity(REQUEST_SLOTS),
            device: device.clone(),
        })
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    /// Queues a copy between `bytes` at `offset` in the mailbox and their place in the mirror.
    pub fn mail(&mut self, purpose: Purpose, direction: Direction, offset: usize, bytes: usize) {
        let mirrored = if matches!(purpose, Purpose::Listing(_)) { mailbox::listing(0) } else { offset };
        let local = (self.mirror.mapping.span().start().expose_provenance() + mirrored) as u64;
        let host = self.mailbox_address.wrapping_add(offset as u64);
        let transfer = Transfer { purpose, direction, host, local, left: bytes as u64, tasks: 0 };
        self.mail.push_back(self.open.insert(transfer));
    }

    /// Queues a copy between the pool and a buffer of the host.
    pub fn data(&mut self, CopyRequest { direction, host, local, id }: CopyRequest) {
        let (purpose, local) =
            (Purpose::Data { key: host.key, id }, local.start().expose_provenance() as u64);
        let transfer = Transfer { purpose, direction, host: host.address, local, left: host.bytes, tasks: 0 };
        self.data.push_back(self.open.insert(transfer));
    }

    /// Submits what the device has room for. After an error this must only be dropped.
    #[inline]
    #[allow(unsafe_code)]
    pub fn submit(&mut self) -> Result<(), LinkError> {
        while self.dma.has_room()
            && let Some(&tag) = self.mail.front().or(self.data.front().filter(|_| !self.awaits_listing))
        {
            let transfer = &mut self.open[tag];
            let (host, local, queue) = match transfer.purpose {
                Purpose::Data { key, .. } => match self.imports.get_mut((key % MAX_REGIONS) as usize) {
                    Some(Some(import)) if import.key == key => {
                        import.tasks += 1;
                        (&import.map, &self.pool.map, &mut self.data)
                    }
                    _ => {
                        let offset = mailbox::listing(key % MAX_REGIONS);
                        self.mail(Purpose::Listing(key), Direction::Fetch, offset, size_of::<Listing>());
                        self.awaits_listing = true;
                        continue;
                    }
                },
                _ => (&self.mailbox, &self.mirror.map, &mut self.mail),
            };
            let (host, local) = ((host, transfer.host), (local, transfer.local));
            let (from, to) =
                if transfer.direction == Direction::Fetch { (host, local) } else { (local, host) };
            let bytes = transfer.left.min(self.dma.most_bytes);
            // SAFETY: an import is replaced only when it has no task, and the other maps outlive `self.dma`. Only the
            // driver's thread submits copies. The mirror is accessed only by atomics, and a `CopyRequest` promises that
            // its part of the pool is left alone.
            unsafe { self.dma.submit(from, to, bytes as usize, tag as u64) }.map_err(unreachable_memory)?;
            (transfer.host, transfer.local) = (transfer.host.wrapping_add(bytes), transfer.local + bytes);
            (transfer.left, transfer.tasks) = (transfer.left - bytes, transfer.tasks + 1);
            if transfer.left == 0 {
                queue.pop_front();
            }
        }
        Ok(())
    }

    /// A transfer that has ended, if there is one. After an error this must only be dropped.
    #[inline]
    pub fn next_ended(&mut self) -> Result<Option<Purpose>, LinkError> {
        while let Some((tag, outcome)) = self.dma.next_ended() {
            let transfer = &mut self.open[tag as usize];
            transfer.tasks -= 1;
            match transfer.purpose {
                Purpose::Data { key, .. } => {
                    outcome.map_err(unreachable_memory)?;
                    self.imports[(key % MAX_REGIONS) as usize].as_mut().expect("it has a task").tasks -= 1;
                }
                // The mailbox is exported for as long as the client lives.
                _ => outcome.map_err(|_| LinkError::Closed)?,
            }
            if (transfer.left, transfer.tasks) == (0, 0) {
                match self.open.remove(tag as usize).purpose {
                    Purpose::Listing(key) => self.import(key).map_err(unreachable_memory)?,
                    purpose => return Ok(Some(purpose)),
                }
            }
        }
        Ok(None)
    }

    #[cold]
    fn import(&mut self, key: u32) -> io::Result<()> {
        let (mut listing, index) = (Listing::new_zeroed(), (key % MAX_REGIONS) as usize);
        load_bytes(
            words(&self.mirror.mapping, mailbox::listing(0), size_of::<Listing>()),
            listing.as_mut_bytes(),
        );
        self.imports.resize_with(self.imports.len().max(index + 1), || None);
        let is_free = self.imports[index].as_ref().is_none_or(|earlier| earlier.tasks == 0);
        let export = listing.export.get(..listing.len as usize).filter(|_| listing.key == key && is_free);
        let export = export.ok_or_else(|| io::Error::other("its directory has no such key"))?;
        self.imports[index] = Some(Import { key, map: Map::import(&self.device, export)?, tasks: 0 });
        self.awaits_listing = false;
        Ok(())
    }
}
