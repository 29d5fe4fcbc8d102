//! The frames that wait to be written to one connection.

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;

use outboard_proto::Header;
use zerocopy::IntoBytes;

use super::zero_copy::{SplicePipe, WINDOW_BYTES, stage};
use crate::fabric::sys::{GatherList, Readable, SendBuffer};
use crate::fabric::transfers::TransferTable;
use outboard_proto::WorkRequestId;

/// The written part of [`FrameQueue::bytes`] is removed once it is longer than this and than the rest.
const COMPACT_BYTES: usize = 64 << 10;

/// The payload of a put's frame, which is written from where it lies.
struct Payload {
    /// The offset in [`FrameQueue::bytes`] at which it belongs: just after its header.
    offset: usize,
    /// How many of its last bytes have not been written.
    unsent_bytes: usize,
    source: PayloadSource,
}

enum PayloadSource {
    /// The buffer of a put that completes once this payload is written. The payload of a confirmation is empty.
    Final(WorkRequestId),
    /// The buffer of a zero-copy put, which goes on to wait for its receipt.
    ZeroCopy(WorkRequestId),
    /// A copy of what had not been written when the put was cancelled.
    Cancelled(Vec<u8>),
}

impl Payload {
    fn unsent<'a>(&'a self, transfers: &'a TransferTable) -> io::Result<Readable<'a>> {
        match &self.source {
            PayloadSource::Final(id) | PayloadSource::ZeroCopy(id) => transfers
                .send_buffer(*id)
                .and_then(|buffer| buffer.tail(self.unsent_bytes))
                .ok_or_else(|| io::Error::other("the driver has reused the id of an open put")),
            PayloadSource::Cancelled(copy) => Ok(copy[copy.len() - self.unsent_bytes..].into()),
        }
    }

    fn is_zero_copy(&self) -> bool {
        matches!(self.source, PayloadSource::ZeroCopy(_))
    }

    fn belongs_to(&self, put: WorkRequestId) -> bool {
        matches!(self.source, PayloadSource::Final(id) | PayloadSource::ZeroCopy(id) if id == put)
    }
}

#[derive(Default)]
pub(in crate::fabric) struct FrameQueue {
    /// Headers and the payloads of messages, end to end.
    bytes: Vec<u8>,
    /// How much of `bytes` has been written.
    written: usize,
    /// The payloads of puts, in order of their offsets.
    payloads: VecDeque<Payload>,
    /// The zero-copy puts that have started and have no receipt, oldest first. A cancelled one has no id.
    awaiting_receipt: VecDeque<(Header, Option<WorkRequestId>)>,
    /// The zero-copy puts that cannot start until a receipt makes room in the window.
    awaiting_window: VecDeque<(WorkRequestId, Header)>,
    /// Opened for the first zero-copy put. If the system forbids `vmsplice`, the same frames go by `sendmsg`.
    pipe: Option<io::Result<SplicePipe>>,
}

impl FrameQueue {
    /// Whether there is nothing to write now. Puts may still be waiting for receipts.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
            && self.payloads.is_empty()
            && !matches!(&self.pipe, Some(Ok(pipe)) if pipe.held_bytes > 0)
    }

    /// The length of the headers and messages that wait.
    pub fn backlog_bytes(&self) -> usize {
        self.bytes.len() - self.written
    }

    pub fn push_message(&mut self, header: &Header, payload: &[u8]) {
        self.bytes.extend_from_slice(header.as_bytes());
        self.bytes.extend_from_slice(payload);
    }

    pub fn push_copied_put(&mut self, id: WorkRequestId, header: &Header) {
        self.push_put_frame(header, header.payload_bytes(), PayloadSource::Final(id));
    }

    pub fn push_zero_copy_put(&mut self, id: WorkRequestId, header: &Header) {
        self.pipe.get_or_insert_with(SplicePipe::open);
        self.awaiting_window.push_back((id, *header));
        self.start_zero_copy_puts();
    }

    fn push_put_frame(&mut self, header: &Header, unsent_bytes: usize, source: PayloadSource) {
        self.push_message(header, &[]);
        self.payloads.push_back(Payload { offset: self.bytes.len(), unsent_bytes, source });
    }

    fn start_zero_copy_puts(&mut self) {
        let mut in_flight: usize =
            self.awaiting_receipt.iter().map(|(header, _)| header.payload_bytes()).sum();
        while in_flight < WINDOW_BYTES
            && let Some((id, header)) = self.awaiting_window.pop_front()
        {
            let data = Header { stage: stage::ZERO_COPY_DATA, ..header };
            self.push_put_frame(&data, header.payload_bytes(), PayloadSource::ZeroCopy(id));
            self.awaiting_receipt.push_back((header, Some(id)));
            in_flight += header.payload_bytes();
        }
    }

    /// Handles a receipt, which is for the oldest zero-copy put, and confirms that put unless it was cancelled. A
    /// receipt for data that has not all been written cannot be genuine, and is ignored.
    pub fn on_receipt(&mut self) {
        let Some(&(header, id)) = self.awaiting_receipt.front() else { return };
        if id.is_some_and(|id| self.payloads.iter().any(|payload| payload.belongs_to(id))) {
            return;
        }
        self.awaiting_receipt.pop_front();
        if let Some(id) = id {
            self.push_put_frame(
                &Header { stage: stage::CONFIRMATION, ..header },
                0,
                PayloadSource::Final(id),
            );
        }
        self.start_zero_copy_puts();
    }

    /// Lets go of a put. A frame that is already queued must still be written whole, so its unwritten part is copied.
    pub fn cancel(&mut self, id: WorkRequestId, buffer: &SendBuffer) {
        self.awaiting_window.retain(|&(waiting, _)| waiting != id);
        for (_, waiting) in &mut self.awaiting_receipt {
            waiting.take_if(|waiting| *waiting == id);
        }
        if let Some(payload) = self.payloads.iter_mut().find(|payload| payload.belongs_to(id))
            && let Some(unsent) = buffer.tail(payload.unsent_bytes)
        {
            payload.source = PayloadSource::Cancelled(unsent.to_vec());
        }
    }

    /// Writes as much as the socket takes, and returns whether that was everything.
    pub fn write(&mut self, stream: &TcpStream, transfers: &mut TransferTable) -> io::Result<bool> {
        while !self.is_empty() {
            if let Some(Ok(pipe)) = &mut self.pipe {
                if pipe.held_bytes > 0 {
                    if !pipe.empty_into(stream)? {
                        return Ok(false);
                    }
                    continue;
                } else if let Some(payload) = self.payloads.front()
                    && payload.is_zero_copy()
                    && payload.offset == self.written
                {
                    match pipe.fill(payload.unsent(transfers)?) {
                        Ok(taken) => self.advance(taken, transfers),
                        Err(error) => self.pipe = Some(Err(error)),
                    }
                    continue;
                }
            }
            let mut list = GatherList::new();
            let splice_follows = self.gather(&mut list, transfers)?;
            let offered = list.bytes();
            let Some(taken) = list.send(stream, splice_follows)? else { return Ok(false) };
            self.advance(taken, transfers);
            if taken < offered {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fills `list` with the next bytes of the stream. Returns true if it stopped at a payload that needs the pipe.
    #[inline]
    fn gather<'a>(&'a self, list: &mut GatherList<'a>, transfers: &'a TransferTable) -> io::Result<bool> {
        let mut at = self.written;
        for payload in &self.payloads {
            if !list.push(self.bytes[at..payload.offset].into()) {
                return Ok(false);
            } else if payload.is_zero_copy() && matches!(self.pipe, Some(Ok(_))) {
                return Ok(true);
            } else if !list.push(payload.unsent(transfers)?) {
                return Ok(false);
            }
            at = payload.offset;
        }
        list.push(self.bytes[at..].into());
        Ok(false)
    }

    /// Removes the `taken` bytes that the kernel has accepted, and completes the puts that end within them.
    fn advance(&mut self, mut taken: usize, transfers: &mut TransferTable) {
        while let Some(payload) = self.payloads.front_mut().filter(|next| next.offset <= self.written + taken)
        {
            taken -= payload.offset - std::mem::replace(&mut self.written, payload.offset);
            let of_payload = taken.min(payload.unsent_bytes);
            (payload.unsent_bytes, taken) = (payload.unsent_bytes - of_payload, taken - of_payload);
            if payload.unsent_bytes > 0 {
                break;
            }
            if let PayloadSource::Final(id) = payload.source {
                transfers.complete_send_later(id);
            }
            self.payloads.pop_front();
        }
        self.written += taken;
        if self.backlog_bytes() == 0 || self.written > COMPACT_BYTES.max(self.backlog_bytes()) {
            self.bytes.drain(..self.written);
            self.payloads.iter_mut().for_each(|payload| payload.offset -= self.written);
            self.written = 0;
        }
    }
}
