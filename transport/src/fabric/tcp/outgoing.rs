//! What waits to be sent on one connection.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;

use outboard_proto::Header;
use zerocopy::IntoBytes;

use super::loan::{CONFIRMATION, LENT, Pipe, WINDOW_BYTES};
use crate::Span;

/// The most pieces in one system call.
const PIECES: usize = 32;
const COMPACT_BYTES: usize = 64 << 10;

/// A put's data, which is sent from where it lies.
struct Put {
    /// It follows this much of [`Outgoing::bytes`].
    after: usize,
    unsent: Span,
    source: Source,
}

enum Source {
    /// The ticket ends once this has gone.
    Ticket(u32),
    /// It ends with the confirmation.
    Lent(u32),
    /// What was unsent when the ticket was withdrawn.
    Copy(#[allow(dead_code)] Vec<u8>),
}

#[derive(Default)]
pub(super) struct Outgoing {
    /// Headers and messages, end to end.
    bytes: Vec<u8>,
    /// How much of `bytes` has gone.
    sent: usize,
    puts: VecDeque<Put>,
    /// The lent puts that lack a receipt, each with its ticket unless that was withdrawn.
    loans: VecDeque<(Header, Option<u32>)>,
    /// Loans that have not begun, since the others fill the window.
    later: VecDeque<(u32, Header, Span)>,
    /// Opened for the first loan. Where the system forbids lending, the data is copied.
    pipe: Option<io::Result<Pipe>>,
}

impl Outgoing {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
            && self.puts.is_empty()
            && !matches!(&self.pipe, Some(Ok(pipe)) if pipe.held_bytes > 0)
    }

    /// The bytes of headers and messages that wait.
    pub fn backlog(&self) -> usize {
        self.bytes.len() - self.sent
    }

    pub fn message(&mut self, header: &Header, payload: &[u8]) {
        self.bytes.extend_from_slice(header.as_bytes());
        self.bytes.extend_from_slice(payload);
    }

    /// # Safety
    /// `from` must stay readable until the ticket is sent or withdrawn, or this is dropped.
    pub unsafe fn put(&mut self, ticket: u32, header: &Header, from: Span) {
        self.message(header, &[]);
        self.puts.push_back(Put { after: self.bytes.len(), unsent: from, source: Source::Ticket(ticket) });
    }

    /// # Safety
    /// As for [`put`](Self::put).
    pub unsafe fn lend(&mut self, ticket: u32, header: &Header, from: Span) {
        self.pipe.get_or_insert_with(Pipe::open);
        self.later.push_back((ticket, *header, from));
        self.begin_loans();
    }

    fn begin_loans(&mut self) {
        let mut lent_bytes: usize = self.loans.iter().map(|(header, _)| header.payload_bytes()).sum();
        while lent_bytes < WINDOW_BYTES
            && let Some((ticket, header, unsent)) = self.later.pop_front()
        {
            self.message(&Header { stage: LENT, ..header }, &[]);
            self.puts.push_back(Put { after: self.bytes.len(), unsent, source: Source::Lent(ticket) });
            self.loans.push_back((header, Some(ticket)));
            lent_bytes += unsent.len();
        }
    }

    /// Confirms the oldest loan, if its source is still held. A receipt for data that has yet to leave is a lie.
    pub fn take_receipt(&mut self) {
        let Some(&(header, ticket)) = self.loans.front() else { return };
        if self.puts.iter().any(|put| matches!(put.source, Source::Lent(t) if Some(t) == ticket)) {
            return;
        }
        self.loans.pop_front();
        if let Some(ticket) = ticket {
            self.message(&Header { stage: CONFIRMATION, ..header }, &[]);
            self.puts.push_back(Put {
                after: self.bytes.len(),
                unsent: Span::EMPTY,
                source: Source::Ticket(ticket),
            });
        }
        self.begin_loans();
    }

    /// Copies what is left of a put, so that the stream stays whole without its source.
    pub fn withdraw(&mut self, ticket: u32) {
        self.later.retain(|&(held, ..)| held != ticket);
        for (_, held) in &mut self.loans {
            held.take_if(|held| *held == ticket);
        }
        if let Some(put) = self
            .puts
            .iter_mut()
            .find(|put| matches!(put.source, Source::Ticket(t) | Source::Lent(t) if t == ticket))
        {
            let mut copy = vec![0; put.unsent.len()];
            // SAFETY: the source is readable until this returns, and the copy is as long.
            unsafe { put.unsent.start().copy_to_nonoverlapping(copy.as_mut_ptr(), copy.len()) };
            put.unsent = Span::new(copy.as_mut_ptr(), copy.len());
            put.source = Source::Copy(copy);
        }
    }

    /// Sends as much as the kernel takes, and reports each put that has gone. True if that was everything.
    pub fn write(&mut self, stream: &TcpStream, mut on_sent: impl FnMut(u32)) -> io::Result<bool> {
        while !self.is_empty() {
            if let Some(Ok(pipe)) = &mut self.pipe {
                if pipe.held_bytes > 0 {
                    if !pipe.empty_into(stream)? {
                        return Ok(false);
                    }
                    continue;
                } else if let Some(&Put { after, unsent, source: Source::Lent(_) }) = self.puts.front()
                    && after == self.sent
                {
                    match pipe.fill(unsent) {
                        Ok(taken) => self.consume(taken, &mut on_sent),
                        Err(error) => self.pipe = Some(Err(error)),
                    }
                    continue;
                }
            }
            let mut pieces = [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; PIECES];
            let (mut count, mut offered) = (0, 0);
            let mut flags = libc::MSG_NOSIGNAL;
            for (span, is_lent) in self.unsent().filter(|(span, _)| !span.is_empty()).take(PIECES) {
                if is_lent && matches!(self.pipe, Some(Ok(_))) {
                    flags |= libc::MSG_MORE;
                    break;
                }
                pieces[count] = libc::iovec { iov_base: span.start().cast(), iov_len: span.len() };
                (count, offered) = (count + 1, offered + span.len());
            }
            // SAFETY: a zeroed `msghdr` is valid, and each piece is `bytes`, a copy or an open put's source.
            let taken = unsafe {
                let mut message: libc::msghdr = std::mem::zeroed();
                (message.msg_iov, message.msg_iovlen) = (pieces.as_mut_ptr(), count as _);
                libc::sendmsg(stream.as_raw_fd(), &message, flags)
            };
            let Some(taken) = super::moved(taken)? else { return Ok(false) };
            self.consume(taken, &mut on_sent);
            if taken < offered {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Each piece, and whether it is lent.
    fn unsent(&self) -> impl Iterator<Item = (Span, bool)> {
        let mut at = self.sent;
        let puts = self.puts.iter().map(|put| (put.after, put.unsent, matches!(put.source, Source::Lent(_))));
        puts.chain([(self.bytes.len(), Span::EMPTY, false)]).flat_map(move |(after, data, is_lent)| {
            let before = &self.bytes[std::mem::replace(&mut at, after)..after];
            [(Span::new(before.as_ptr().cast_mut(), before.len()), false), (data, is_lent)]
        })
    }

    fn consume(&mut self, mut taken: usize, on_sent: &mut impl FnMut(u32)) {
        while let Some(put) = self.puts.front_mut().filter(|put| put.after <= self.sent + taken) {
            taken -= put.after - std::mem::replace(&mut self.sent, put.after);
            let of_put = taken.min(put.unsent.len());
            (put.unsent, taken) = (super::skip(put.unsent, of_put), taken - of_put);
            if !put.unsent.is_empty() {
                break;
            }
            if let Source::Ticket(ticket) = put.source {
                on_sent(ticket);
            }
            self.puts.pop_front();
        }
        self.sent += taken;
        if self.backlog() == 0 || self.sent > COMPACT_BYTES.max(self.backlog()) {
            self.bytes.drain(..self.sent);
            self.puts.iter_mut().for_each(|put| put.after -= self.sent);
            self.sent = 0;
        }
    }
}

/// Whether the peer's kernel has acknowledged all that was written.
pub(super) fn is_acknowledged(stream: &TcpStream) -> bool {
    let mut waiting: libc::c_int = 0;
    // SAFETY: this request writes one int.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut waiting) != 0 || waiting == 0 }
}
