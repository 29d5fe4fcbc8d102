//! Reads one connection's frames, and turns them into events.

use std::io;
use std::net::TcpStream;

use outboard_proto::{FrameKind, Header, MESSAGE_BYTES};
use zerocopy::FromBytes;

use super::outgoing::FrameQueue;
use super::zero_copy::stage;
use crate::fabric::sys::{self, Writable};
use crate::fabric::transfers::TransferTable;
use crate::fabric::{EndpointId, Event, Inbox};

const BUFFER_BYTES: usize = 32 << 10;
/// How far a read goes past the current frame while puts are expected. That covers a few clear-to-send messages and the
/// next header. Any data of a put that comes with them must be copied, which costs less than another system call.
const LOOKAHEAD_BYTES: usize = 1024;
/// The most that one poll reads, so that the driver uses received chunks while they are still in the cache.
const POLL_BYTES: usize = 512 << 10;
const POLL_READS: usize = 16;

const _: () = assert!(BUFFER_BYTES >= size_of::<Header>() + MESSAGE_BYTES + LOOKAHEAD_BYTES);

/// A put whose header has been read, and whose data is arriving.
struct IncomingPut {
    header: Header,
    missing_bytes: usize,
    /// Whether a posted receive matched the header when it arrived. If none did, the put is discarded.
    was_expected: bool,
}

impl IncomingPut {
    /// Where the missing bytes go. `None` if they are to be discarded, which includes after a cancellation.
    #[inline]
    fn destination<'a>(&self, peer: EndpointId, transfers: &'a mut TransferTable) -> Option<Writable<'a>> {
        let receive = transfers.matching_receive(peer, &self.header).filter(|_| self.was_expected)?;
        receive.buffer.tail(self.missing_bytes)
    }
}

pub(super) struct FrameReader {
    buffer: Box<[u8]>,
    /// How much of `buffer` is in use. Between reads that is the start of one frame, or nothing during a put.
    filled: usize,
    put: Option<IncomingPut>,
}

impl FrameReader {
    pub fn new() -> Self {
        Self { buffer: vec![0; BUFFER_BYTES].into(), filled: 0, put: None }
    }

    /// Reads a bounded amount. The end of the stream is `ConnectionReset`, and a bad frame is `InvalidData`.
    pub fn read(
        &mut self,
        stream: &TcpStream,
        peer: EndpointId,
        transfers: &mut TransferTable,
        replies: &mut FrameQueue,
        inbox: &mut Inbox,
    ) -> io::Result<()> {
        let mut total = 0;
        for _ in 0..POLL_READS {
            let expects_puts = transfers.has_receives_from(peer);
            let direct = self.put.as_ref().and_then(|put| put.destination(peer, transfers));
            let buffered_bytes = self.bytes_to_buffer(expects_puts, direct.is_some());
            let direct = direct.unwrap_or(Writable::EMPTY);
            let direct_bytes = direct.len();
            let read =
                match sys::read_scattered(stream, direct, &mut self.buffer[self.filled..][..buffered_bytes])?
                {
                    None => break,
                    Some(0) => return Err(io::ErrorKind::ConnectionReset.into()),
                    Some(read) => read,
                };
            if let Some(put) = &mut self.put {
                put.missing_bytes -= read.min(direct_bytes);
                inbox.has_progress = true;
            }
            self.filled += read.saturating_sub(direct_bytes);
            self.decode(peer, transfers, replies, inbox)?;
            total += read;
            if read < direct_bytes + buffered_bytes || total >= POLL_BYTES {
                break;
            }
        }
        Ok(())
    }

    /// How much the next read may put into `buffer`. While puts are expected, that is only the rest of the current
    /// frame and a little more, so that the data of the next put can be read straight into its own buffer.
    fn bytes_to_buffer(&self, expects_puts: bool, has_destination: bool) -> usize {
        let rest_of_frame = match &self.put {
            _ if !expects_puts => BUFFER_BYTES,
            Some(_) if has_destination => 0,
            Some(discarded) => discarded.missing_bytes,
            None => Header::read_from_prefix(&self.buffer[..self.filled])
                .map_or(0, |(header, payload)| header.payload_bytes() - payload.len()),
        };
        (rest_of_frame + LOOKAHEAD_BYTES).min(BUFFER_BYTES - self.filled)
    }

    /// Handles every whole frame in `buffer`, and keeps the incomplete one that may follow.
    fn decode(
        &mut self,
        peer: EndpointId,
        transfers: &mut TransferTable,
        replies: &mut FrameQueue,
        inbox: &mut Inbox,
    ) -> io::Result<()> {
        let mut bytes = &self.buffer[..self.filled];
        loop {
            if let Some(put) = &mut self.put {
                let (data, rest) = bytes.split_at(put.missing_bytes.min(bytes.len()));
                if let Some(destination) = put.destination(peer, transfers) {
                    destination.write(data);
                }
                put.missing_bytes -= data.len();
                bytes = rest;
                if put.missing_bytes > 0 {
                    break;
                }
                let IncomingPut { header, was_expected, .. } = *put;
                self.put = None;
                if header.stage == stage::ZERO_COPY_DATA {
                    replies.push_message(&Header { stage: stage::RECEIPT, ..header }, &[]);
                    if was_expected && let Some(receive) = transfers.matching_receive(peer, &header) {
                        receive.awaits_confirmation = true;
                    }
                } else if was_expected {
                    transfers.complete_receive(peer, Header { stage: stage::COPIED, ..header }, inbox);
                }
            }
            let Ok((header, rest)) = Header::read_from_prefix(bytes) else { break };
            let len = header.payload_bytes();
            if header.kind == FrameKind::Put as u8 {
                let receive = transfers.matching_receive(peer, &header);
                match header.stage {
                    stage::RECEIPT => replies.on_receipt(),
                    stage::CONFIRMATION => {
                        if receive.is_some_and(|receive| receive.awaits_confirmation) {
                            transfers.complete_receive(
                                peer,
                                Header { stage: stage::COPIED, ..header },
                                inbox,
                            );
                        }
                    }
                    _ => {
                        self.put =
                            Some(IncomingPut { header, missing_bytes: len, was_expected: receive.is_some() })
                    }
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
