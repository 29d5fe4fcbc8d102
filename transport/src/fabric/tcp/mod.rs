//! The fabric over TCP.
//!
//! A connection is one stream of frames, each a [`Header`] followed by its payload. The data of a put goes between the
//! driver's buffer and the kernel without a copy in this process.
//!
//! # The life of a put
//!
//! The receiver posts a buffer, and its driver sends the remote descriptor in a clear-to-send message. On TCP the
//! descriptor holds no address: it is the receiver's transfer id and a generation number that is never reused. The
//! sender repeats it in the put's header, and then sends the data in one of two ways.
//!
//! **A copied put** is one frame. This is the way for data that lies in the pool or is shorter than 64 KiB.
//!
//! 1. The sender writes the header and the data with `sendmsg`. It reports `Sent` once the kernel has copied the last
//!    byte into the socket's buffer.
//! 2. The receiver finds the posted buffer from the header, and reads the data straight into it. It reports
//!    `PutReceived` after the last byte.
//!
//! **A zero-copy put** is three frames. This is the way for 64 KiB or more of a rank's own buffer, and
//! [`zero_copy`] gives the reason for the two extra frames.
//!
//! 1. *Data*, from the sender, which passes the buffer's pages to the socket with `vmsplice` and `splice`.
//! 2. *Receipt*, from the receiver, once it has read all the data into the posted buffer. It reports nothing yet.
//! 3. *Confirmation*, from the sender, unless its driver has cancelled the put meanwhile. The sender reports `Sent`
//!    when it has written this frame, and the receiver reports `PutReceived` when it has read it.
//!
//! Messages and copied puts arrive in the order in which they were queued. A zero-copy put completes a round trip
//! later, so frames that were queued after it can overtake it.
//!
//! Either side can cancel at any time, and the stream stays intact. The sender copies whatever it has not yet written
//! of a queued frame. The receiver discards data for which no posted buffer matches, and still sends the receipt.

mod incoming;
mod outgoing;
#[cfg(test)]
mod tests;
mod zero_copy;

use std::io::{self, ErrorKind};
use std::mem::{self, MaybeUninit};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use outboard_proto::{Header, RemoteDescriptor};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use self::incoming::FrameReader;
use self::outgoing::FrameQueue;
use super::backend::{Backend, CreateEnd};
use super::connections::Connections;
use super::peer_table::{ConnectionState, Peer};
use super::setup::Setup;
use super::transfers::{TransferRole, TransferTable};
use super::{EndpointId, Inbox, sys};
use crate::{Mapping, MemoryHandle, Span};
use outboard_proto::WorkRequestId;

/// The epoll token of the set-up. The token of a connection is its peer's id.
const SETUP: u64 = u64::MAX;
/// The teams' credits keep a peer's queue far below this, unless the peer asks for replies and never reads them.
const MAX_BACKLOG_BYTES: usize = 256 << 20;

pub(super) struct TcpConnection {
    reader: FrameReader,
    /// Whether the socket's buffer was full at the last write.
    is_blocked: bool,
    /// Whether epoll reports the socket when it is writable.
    watches_writable: bool,
}

pub(super) struct TcpBackend {
    pool: MemoryHandle,
    epoll: OwnedFd,
    /// The number of receives posted so far. It tells apart the receives that have had the same transfer id.
    generation: u64,
}

impl TcpBackend {
    pub fn open(setup: &Setup, pool: &Arc<Mapping>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, setup.fd(), EventData::new_u64(SETUP), EventFlags::IN)?;
        Ok(Self { pool: MemoryHandle::of_pool(pool, None), epoll, generation: 0 })
    }
}

/// Handles what epoll has reported for the connection with `id`.
fn on_ready(fabric: &mut Connections<TcpBackend>, id: EndpointId, flags: EventFlags, inbox: &mut Inbox) {
    let Some(Peer { state: ConnectionState::Open(connection, stream), queue, .. }) = fabric.peers.get_mut(id)
    else {
        return;
    };
    let had_nothing_to_send = queue.is_empty();
    if flags != EventFlags::OUT
        && let Err(error) = connection.reader.read(stream, id, &mut fabric.transfers, queue, inbox)
    {
        match error.kind() {
            ErrorKind::ConnectionReset => fabric.on_closed_by_peer(id),
            _ => fabric.fail(id, &error),
        }
    } else if flags.contains(EventFlags::OUT) {
        connection.is_blocked = false;
        fabric.flush_peer(id);
    } else if TcpBackend::is_overfull(queue) {
        fabric.close(id);
    } else if had_nothing_to_send && !queue.is_empty() {
        // Reading has queued receipts or confirmations. The driver does not know of them, and would not flush.
        fabric.flush_peer(id);
    }
}

impl Backend for TcpBackend {
    type Connection = TcpConnection;
    type Queue = FrameQueue;
    /// The stream of the set-up is the connection, so the two ends have nothing more to exchange.
    type RemoteInfo = ();

    const FAILURE_MESSAGE: &str = "a fabric connection has failed";

    fn pool(&self) -> &MemoryHandle {
        &self.pool
    }

    fn prepare(&mut self, _: EndpointId) -> io::Result<CreateEnd<Self>> {
        Ok(Box::new(|_| {
            Ok(TcpConnection { reader: FrameReader::new(), is_blocked: false, watches_writable: false })
        }))
    }

    fn encode(&self, _: &TcpConnection, _: u32) -> Vec<u8> {
        Vec::new()
    }

    fn encode_refusal(_: &io::Error) -> Vec<u8> {
        Vec::new()
    }

    fn decode(_: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn connect(_: &mut TcpConnection, (): &(), _: bool) -> io::Result<()> {
        Ok(())
    }

    fn watch(&self, stream: &TcpStream, peer: EndpointId) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, stream, EventData::new_u64(peer.0.into()), EventFlags::IN)?)
    }

    fn unwatch(&self, stream: &TcpStream) {
        let _ = epoll::delete(&self.epoll, stream);
    }

    /// Only a read finds the end of the stream, after all the frames that came before it.
    fn was_closed_by_peer(_: &TcpStream) -> bool {
        false
    }

    #[inline]
    fn is_overfull(queue: &FrameQueue) -> bool {
        queue.backlog_bytes() > MAX_BACKLOG_BYTES
    }

    fn is_drained(_: &TcpConnection, stream: &TcpStream, queue: &FrameQueue) -> bool {
        queue.is_empty() && sys::is_acknowledged(stream)
    }

    #[inline]
    fn queue_message(queue: &mut FrameQueue, header: &Header, payload: &[u8]) {
        queue.push_message(header, payload);
    }

    #[inline]
    fn queue_put(&self, queue: &mut FrameQueue, id: WorkRequestId, header: &Header, source: Span) {
        let is_in_pool = self.pool.span().offset_of(source).is_some();
        if source.len() < zero_copy::MIN_BYTES || is_in_pool {
            queue.push_copied_put(id, header);
        } else {
            queue.push_zero_copy_put(id, header);
        }
    }

    #[inline]
    fn remote_descriptor(&mut self, id: WorkRequestId, _: Span, _: u32) -> RemoteDescriptor {
        self.generation += 1;
        RemoteDescriptor { address: self.generation, key: 0, work_id: id }
    }

    /// A receive needs no work here: the reader discards the rest of a put once its buffer has left the table.
    fn cancel(peer: &mut Peer<Self>, id: WorkRequestId, role: &TransferRole, _: bool) -> bool {
        if let TransferRole::Send(buffer) = role {
            peer.queue.cancel(id, buffer);
        }
        true
    }

    fn flush(
        &self,
        peer: EndpointId,
        connection: &mut TcpConnection,
        stream: &TcpStream,
        queue: &mut FrameQueue,
        transfers: &mut TransferTable,
    ) -> io::Result<()> {
        if connection.is_blocked {
            return Ok(());
        }
        let was_empty = queue.is_empty();
        let written = queue.write(stream, transfers);
        connection.is_blocked = !matches!(written, Ok(true));
        // Epoll keeps watching for writability until it reports that with nothing to write. That spares a busy
        // connection two `epoll_ctl` calls for each burst.
        let watch = connection.is_blocked || (connection.watches_writable && !was_empty);
        let interest = if watch { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        let is_watched = mem::replace(&mut connection.watches_writable, watch) == watch
            || epoll::modify(&self.epoll, stream, EventData::new_u64(peer.0.into()), interest).is_ok();
        if written.is_err() || !is_watched {
            // Returning the error would lose the frames that have already arrived. The reader delivers them, and then
            // finds the end of the stream.
            let _ = stream.shutdown(Shutdown::Both);
        }
        Ok(())
    }

    #[inline]
    fn poll(fabric: &mut Connections<Self>, inbox: &mut Inbox) {
        let mut space = [MaybeUninit::uninit(); 64];
        // The wait fails only when a signal interrupts it.
        let ready = epoll::wait(&fabric.backend.epoll, &mut space, Some(&Timespec::default()));
        for event in ready.iter().flat_map(|(ready, _)| ready.iter()) {
            match event.data.u64() {
                SETUP => fabric.poll_setup(inbox),
                id => on_ready(fabric, EndpointId(id as u32), event.flags, inbox),
            }
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
