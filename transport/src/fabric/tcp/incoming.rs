//! Turns one connection's bytes into events. A frame is a header and then its payload.
#![allow(unsafe_code)]

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;

use outboard_proto::{Header, Kind, MESSAGE_BYTES};
use zerocopy::FromBytes;

use super::loan::{CONFIRMATION, LENT, RECEIPT, WHOLE};
use super::outgoing::Outgoing;
use super::tickets::Tickets;
use crate::Span;
use crate::fabric::{Event, Inbox, PeerId};

const BUFFER_BYTES: usize = 32 << 10;
/// How far to read ahead while puts are expected. It takes in a few grants and the next header, and the
/// little of a put that comes with them is cheaper to copy than another system call.
const LOOKAHEAD_BYTES: usize = 1024;
/// The work of one poll. Landed chunks are best used while they are in the cache.
const POLL_BYTES: usize = 512 << 10;
const POLL_READS: usize = 16;

const _: () = assert!(BUFFER_BYTES >= size_of::<Header>() + MESSAGE_BYTES + LOOKAHEAD_BYTES);

/// A put that has begun to arrive.
struct Arrival {
    header: Header,
    missing: usize,
    /// Where the missing bytes go, or `None` to discard them.
    into: Option<Span>,
}

pub(super) struct Incoming {
    buffer: Box<[u8]>,
    /// Between reads, the start of one frame. It is empty during an arrival.
    filled: usize,
    arrival: Option<Arrival>,
}

impl Incoming {
    pub fn new() -> Self {
        Self { buffer: vec![0; BUFFER_BYTES].into(), filled: 0, arrival: None }
    }

    /// Discards the rest of the put for `ticket`, if it is arriving.
    pub fn withdraw(&mut self, ticket: u32) {
        if let Some(arrival) = self.arrival.as_mut().filter(|arrival| arrival.header.landing.ticket == ticket)
        {
            arrival.into = None;
        }
    }

    /// Reads a bounded amount. The end of the stream is `ConnectionReset`, and a bad frame `InvalidData`.
    pub fn read(
        &mut self,
        stream: &TcpStream,
        peer: PeerId,
        tickets: &mut Tickets,
        replies: &mut Outgoing,
        inbox: &mut Inbox,
    ) -> io::Result<()> {
        let mut total = 0;
        for _ in 0..POLL_READS {
            let direct = self.arrival.as_ref().and_then(|arrival| arrival.into).unwrap_or(Span::EMPTY);
            let ahead = self.read_ahead(tickets.expects_from(peer));
            let spare = &mut self.buffer[self.filled..][..ahead];
            let pieces = [
                libc::iovec { iov_base: direct.start().cast(), iov_len: direct.len() },
                libc::iovec { iov_base: spare.as_mut_ptr().cast(), iov_len: spare.len() },
            ];
            // SAFETY: `direct` is the rest of an open ticket's span, and `spare` is borrowed.
            let read = match super::moved(unsafe { libc::readv(stream.as_raw_fd(), pieces.as_ptr(), 2) })? {
                None => break,
                Some(0) => return Err(io::ErrorKind::ConnectionReset.into()),
                Some(read) => read,
            };
            if let Some(arrival) = &mut self.arrival {
                arrival.advance(read.min(direct.len()));
                inbox.has_progress = true;
            }
            self.filled += read.saturating_sub(direct.len());
            self.decode(peer, tickets, replies, inbox)?;
            total += read;
            if read < direct.len() + ahead || total >= POLL_BYTES {
                break;
            }
        }
        Ok(())
    }

    fn read_ahead(&self, expecting: bool) -> usize {
        let known = match &self.arrival {
            _ if !expecting => BUFFER_BYTES,
            Some(Arrival { into: None, missing, .. }) => *missing,
            Some(_) => 0,
            None => Header::read_from_prefix(&self.buffer[..self.filled])
                .map_or(0, |(header, payload)| header.payload_bytes() - payload.len()),
        };
        (known + LOOKAHEAD_BYTES).min(BUFFER_BYTES - self.filled)
    }

    fn decode(
        &mut self,
        peer: PeerId,
        tickets: &mut Tickets,
        replies: &mut Outgoing,
        inbox: &mut Inbox,
    ) -> io::Result<()> {
        let land = |tickets: &mut Tickets, inbox: &mut Inbox, header: Header| {
            tickets.close(header.landing.ticket);
            inbox.events.push(Event::Landed { peer, header: Header { stage: WHOLE, ..header } });
        };
        let mut bytes = &self.buffer[..self.filled];
        loop {
            if let Some(arrival) = &mut self.arrival {
                let (data, rest) = bytes.split_at(arrival.missing.min(bytes.len()));
                if let Some(into) = arrival.into {
                    // SAFETY: the ticket is open, and `into` is `missing` bytes long.
                    unsafe { into.start().copy_from_nonoverlapping(data.as_ptr(), data.len()) };
                }
                arrival.advance(data.len());
                bytes = rest;
                if arrival.missing > 0 {
                    break;
                }
                let (header, is_wanted) = (arrival.header, arrival.into.is_some());
                if header.stage == LENT {
                    replies.message(&Header { stage: RECEIPT, ..header }, &[]);
                }
                match header.stage {
                    _ if !is_wanted => {}
                    LENT => *tickets.is_filled(header.landing.ticket) = true,
                    _ => land(tickets, inbox, header),
                }
                self.arrival = None;
            }
            let Ok((header, rest)) = Header::read_from_prefix(bytes) else { break };
            let len = header.payload_bytes();
            if header.kind == Kind::Put as u8 {
                let into = tickets.landing(peer, &header);
                match header.stage {
                    RECEIPT => replies.take_receipt(),
                    CONFIRMATION if into.is_some() && *tickets.is_filled(header.landing.ticket) => {
                        land(tickets, inbox, header)
                    }
                    CONFIRMATION => {}
                    _ => self.arrival = Some(Arrival { header, missing: len, into }),
                }
                bytes = rest;
            } else if len > MESSAGE_BYTES {
                let message = format!("a message of {len} bytes is over the limit of {MESSAGE_BYTES}");
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            } else {
                let Some((payload, rest)) = rest.split_at_checked(len) else { break };
                inbox.events.push(Event::Message { peer, header, at: inbox.bytes.len() });
                inbox.bytes.extend_from_slice(payload);
                bytes = rest;
            }
        }
        let left = bytes.len();
        self.buffer.copy_within(self.filled - left..self.filled, 0);
        self.filled = left;
        Ok(())
    }
}

impl Arrival {
    fn advance(&mut self, bytes: usize) {
        self.missing -= bytes;
        self.into = self.into.map(|into| super::skip(into, bytes));
    }
}
