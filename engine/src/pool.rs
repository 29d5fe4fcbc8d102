//! The book-keeping of the pool: slots for chunks, and cells for messages that arrive early.
//!
//! Each team reserves enough slots to finish alone. It may borrow more from a separate share, so a stalled
//! team can never take what another needs.

use outboard_proto::{MESSAGE_BYTES, PayloadCounts};

use crate::Place;

/// The slots that each team reserves. Every schedule finishes with this many.
pub const RESERVED_SLOTS: u32 = 8;

/// The gap before each slot, so that the slots' first bytes do not all compete for one set of the cache. The
/// first slot has a gap too. `malloc` puts a large block 16 bytes past the start of a page, and AMD's cores
/// copy at half speed between such a block and a slot that starts a page.
const STAGGER_BYTES: u64 = 320;

/// The sizes of an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The size of a slot, and so of the largest chunk. A multiple of 64.
    pub slot_bytes: u32,
    /// How many teams there is room for.
    pub teams: u32,
    /// Slots that teams may borrow, beyond their reserves.
    pub shared_slots: u32,
    /// The most that one team may borrow. With the reserve, this limits how much of a broadcast can wait in
    /// the pool for a late rank.
    pub borrow_slots: u32,
    /// Cells for messages that arrive before their receive.
    pub cells: u32,
    /// A team starts no further round while it has this many steps under way for each of its local ranks.
    pub window_steps: u32,
}

impl Limits {
    /// The smallest pool that holds `teams` teams.
    pub fn smallest(slot_bytes: u32, teams: u32) -> Self {
        Self { slot_bytes, teams, shared_slots: 0, borrow_slots: 0, cells: 0, window_steps: 96 }
    }

    /// Divides `pool_bytes`: reserves first for a few teams, then an eighth for borrowing and a sixteenth for
    /// cells, and the rest for more teams. `None` if not even one team fits.
    pub fn within(pool_bytes: u64, slot_bytes: u32) -> Option<Self> {
        let slots = (pool_bytes / u64::from(slot_bytes)).min(1 << 24) as u32;
        let spare = slots.saturating_sub(4 * RESERVED_SLOTS);
        let (shared_slots, cell_slots) = (spare.min(24.max(slots / 8)), spare / 16);
        let cell_slots = cell_slots.min(spare - shared_slots);
        let teams = (slots - shared_slots - cell_slots) / RESERVED_SLOTS;
        let cells = cell_slots.saturating_mul(slot_bytes / MESSAGE_BYTES as u32);
        (teams > 0).then(|| Self {
            shared_slots,
            borrow_slots: 24,
            cells,
            ..Self::smallest(slot_bytes, teams)
        })
    }

    /// The memory that the driver must provide as the pool.
    pub fn pool_bytes(&self) -> u64 {
        self.cell_offset(self.cells)
    }

    fn slots(&self) -> u32 {
        self.teams * RESERVED_SLOTS + self.shared_slots
    }

    fn slot_offset(&self, slot: u32) -> u64 {
        STAGGER_BYTES + u64::from(slot) * (u64::from(self.slot_bytes) + STAGGER_BYTES)
    }

    fn cell_offset(&self, cell: u32) -> u64 {
        self.slot_offset(self.slots()) + u64::from(cell) * MESSAGE_BYTES as u64
    }
}

pub(crate) struct Pool {
    pub limits: Limits,
    /// The sums over all teams, past and present.
    pub payload: PayloadCounts,
    /// Stacks of offsets, so that what was used last, and is still in the cache, is used next.
    slots: Vec<u64>,
    cells: Vec<u64>,
    /// The shared slots that teams hold beyond their reserves.
    borrowed: u32,
    /// The cells that are set aside for eager credits, whether or not a message is in them.
    reserved_cells: u32,
}

impl Pool {
    pub fn new(limits: Limits) -> Self {
        Self {
            slots: (0..limits.slots()).rev().map(|slot| limits.slot_offset(slot)).collect(),
            cells: (0..limits.cells).rev().map(|cell| limits.cell_offset(cell)).collect(),
            limits,
            borrowed: 0,
            payload: PayloadCounts::default(),
            reserved_cells: 0,
        }
    }

    /// A slot for a team that holds `held` slots, if it may have another. Counts the slot in `held`.
    #[inline]
    pub fn take_slot(&mut self, held: &mut u32) -> Option<Place> {
        if *held >= RESERVED_SLOTS {
            if *held - RESERVED_SLOTS == self.limits.borrow_slots || self.borrowed == self.limits.shared_slots
            {
                return None;
            }
            self.borrowed += 1;
        }
        *held += 1;
        Some(Place::pool(self.slots.pop().expect("reserved and shared slots never exceed the pool")))
    }

    #[inline]
    pub fn return_slot(&mut self, held: &mut u32, slot: Place) {
        *held -= 1;
        self.borrowed -= u32::from(*held >= RESERVED_SLOTS);
        self.slots.push(slot.offset);
    }

    /// Sets `cells` aside, if that many are not yet reserved.
    pub fn reserve_cells(&mut self, cells: u32) -> bool {
        let fits = self.reserved_cells + cells <= self.limits.cells;
        self.reserved_cells += if fits { cells } else { 0 };
        fits
    }

    pub fn release_cells(&mut self, cells: u32) {
        self.reserved_cells -= cells;
    }

    pub fn take_cell(&mut self) -> Place {
        Place::pool(self.cells.pop().expect("a credit is backed by a cell"))
    }

    pub fn return_cell(&mut self, cell: Place) {
        self.cells.push(cell.offset);
    }

    pub fn slots_in_use(&self) -> u32 {
        self.limits.slots() - self.slots.len() as u32
    }

    pub fn is_unused(&self) -> bool {
        self.slots_in_use() == 0 && self.reserved_cells == 0 && self.cells.len() == self.limits.cells as usize
    }
}
