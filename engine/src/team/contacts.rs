//! Carries a team's control messages, and remembers which vertices it has given up on.

use std::collections::BTreeMap;

use outboard_proto::{Header, Kind, MAX_RANKS, MESSAGE_BYTES};

use super::{Team, Turn};
use crate::Effects;
use crate::control::{self, Loss, Message};

/// The longest message holds two sets of ranks.
const LONGEST_MESSAGE: usize = MAX_RANKS as usize / 4 + MESSAGE_BYTES;

#[derive(Default)]
pub(super) struct Contact {
    /// Whether it has been sent the team's fault.
    pub told: bool,
    /// Never taken back, so a vertex that returns stays fenced off.
    lost: Option<Loss>,
    fragments: Vec<u8>,
}

impl Contact {
    /// Forgets what may have been cut short with a connection.
    pub fn reconnect(&mut self) {
        (self.told, self.fragments) = (false, Vec::new());
    }
}

/// By vertex. It stays empty in a team that only runs collectives.
#[derive(Default)]
pub(super) struct Contacts(BTreeMap<u32, Contact>);

impl Contacts {
    pub fn of(&mut self, vertex: u32) -> &mut Contact {
        self.0.entry(vertex).or_default()
    }

    pub fn lost(&self, vertex: u32) -> Option<Loss> {
        self.0.get(&vertex)?.lost
    }

    pub fn lose(&mut self, vertex: u32, loss: Loss) {
        let lost = &mut self.of(vertex).lost;
        *lost = Some(loss).max(*lost);
    }
}

impl Team {
    pub(super) fn neighbours(&self) -> impl Iterator<Item = u32> + use<> {
        control::neighbours(self.vertex, self.layout.vertices())
    }

    /// The vertices that it has dealt with and can still tell something.
    pub(super) fn listeners(&self) -> Vec<u32> {
        self.channels.0.iter().filter(|channel| !channel.peer_is_gone).map(|channel| channel.vertex).collect()
    }
}

impl<E: Effects> Turn<'_, E> {
    pub(super) fn tell(&mut self, vertex: u32, message: &Message) {
        let encoded = postcard::to_stdvec(message).expect("a vector can grow");
        let mut pieces = encoded.chunks(MESSAGE_BYTES).peekable();
        while let Some(piece) = pieces.next() {
            let tag = if pieces.peek().is_some() { control::FRAGMENT } else { control::MESSAGE };
            self.send_message(vertex, Kind::Control, Header { tag, ..Header::default() }, piece);
        }
    }

    #[inline]
    pub(super) fn receive_control(&mut self, header: &Header, payload: &[u8]) {
        self.team.channels.open(header.from);
        if header.tag != control::SIGNATURES {
            self.receive_piece(header.from, header.tag == control::MESSAGE, payload);
        } else if self.team.fault.is_none() {
            self.receive_signatures(header, payload);
        }
    }

    #[cold]
    fn receive_piece(&mut self, from: u32, is_last: bool, piece: &[u8]) {
        let fragments = &mut self.team.contacts.of(from).fragments;
        fragments.extend_from_slice(piece);
        if !is_last && fragments.len() < LONGEST_MESSAGE {
            return;
        }
        match postcard::from_bytes(&std::mem::take(fragments)) {
            Ok(Message::Failed(fault, lost)) => self.hear_of_fault(from, fault, lost),
            // The fault goes ahead of every vote.
            Ok(Message::Shrink(vote)) if self.team.fault.is_some() => self.receive_vote(from, vote),
            Ok(_) if self.team.fault.is_some() => {}
            Ok(Message::Overdue(overdue, timeout_ms)) => self.start_census(overdue, timeout_ms, Some(from)),
            Ok(Message::Late(overdue, ranks)) => self.hear_late(from, overdue, ranks),
            Ok(Message::Pausing(step)) => self.announce_pause(step),
            Ok(Message::Paused(step, counts)) => self.hear_counts(from, step, counts),
            Ok(Message::Flush) => self.tell(from, &Message::Flushed),
            Ok(Message::Flushed) => self.team.pause.flushed(from),
            Ok(Message::Shrink(_)) | Err(_) => {
                self.team.contacts.lose(from, Loss::Unreachable);
                self.fail_on_protocol(from);
            }
        }
    }
}
