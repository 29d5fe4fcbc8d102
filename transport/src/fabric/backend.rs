//! What one kind of fabric must provide. [`Connections`] turns any backend into a [`Fabric`](super::Fabric).

use std::io;
use std::net::TcpStream;
use std::os::fd::BorrowedFd;

use outboard_proto::{Header, RemoteDescriptor};

use super::connections::Connections;
use super::peer_table::Peer;
use super::transfers::{TransferRole, TransferTable};
use super::{DirectPath, EndpointId, Inbox};
use crate::{KeyedRange, MemoryHandle, Span};
use outboard_proto::WorkRequestId;

/// Makes this agent's end of a connection, on any thread. The other end is known if the peer has dialled.
pub(super) type CreateEnd<B> =
    Box<dyn FnOnce(Option<&<B as Backend>::RemoteInfo>) -> io::Result<<B as Backend>::Connection> + Send>;

/// The data path of a fabric, and its part in making a connection.
///
/// Every connection starts as a TCP stream on which the two agents exchange hellos. Each hello carries a few bytes of
/// the backend's private data, as in the RDMA connection manager.
pub(super) trait Backend: Send + Sized + 'static {
    /// This agent's end of one connection. Once it is dropped, nothing touches a transfer's memory on its behalf.
    type Connection: Send;
    /// What waits to be sent to one peer. It fills while the connection is being made, and is dropped by a loss.
    type Queue: Default + Send;
    /// What one end must know of the other: the decoded private data.
    type RemoteInfo: Send;

    /// The log's text for a connection that has failed.
    const FAILURE_MESSAGE: &str;

    /// Whether making or connecting an end takes long enough to delay other teams.
    const BUILDS_SLOWLY: bool = false;

    /// See [`Fabric::pool`](super::Fabric::pool).
    fn pool(&self) -> &MemoryHandle;

    /// Returns what makes this agent's end of a connection with `peer`. If either fails, the connections that no team
    /// uses are closed and both are called once more.
    fn prepare(&mut self, peer: EndpointId) -> io::Result<CreateEnd<Self>>;

    /// The private data that describes this agent's end.
    fn encode(&self, connection: &Self::Connection, epoch: u32) -> Vec<u8>;

    /// The private data that tells a peer why this agent cannot connect.
    fn encode_refusal(error: &io::Error) -> Vec<u8>;

    /// Reads a peer's private data, which is not trusted. A refusal is an error.
    fn decode(private_data: &[u8]) -> io::Result<Self::RemoteInfo>;

    /// Joins this agent's end to the peer's. The agent that dialled does so last. This may run on any thread, so it sends
    /// nothing. A flush follows.
    fn connect(
        connection: &mut Self::Connection,
        remote: &Self::RemoteInfo,
        has_dialled: bool,
    ) -> io::Result<()>;

    /// Makes [`fd`](Self::fd) readable whenever the stream of a new connection is.
    fn watch(&self, stream: &TcpStream, peer: EndpointId) -> io::Result<()>;

    /// Undoes [`watch`](Self::watch).
    fn unwatch(&self, stream: &TcpStream);

    /// Whether the peer's closing of `stream` explains a failure that has just occurred.
    fn was_closed_by_peer(stream: &TcpStream) -> bool;

    /// Whether the queue is so long that the peer cannot be reading.
    fn is_overfull(queue: &Self::Queue) -> bool;

    /// Whether everything that was queued has reached the peer's machine.
    fn is_drained(connection: &Self::Connection, stream: &TcpStream, queue: &Self::Queue) -> bool;

    fn queue_message(queue: &mut Self::Queue, header: &Header, payload: &[u8]);

    /// Queues the put `id`, which is open in the transfer table with the buffer `source`.
    fn queue_put(&self, queue: &mut Self::Queue, id: WorkRequestId, header: &Header, source: Span);

    /// The remote descriptor with which the peer of connection `epoch` can put into `destination`.
    fn remote_descriptor(&mut self, id: WorkRequestId, destination: Span, epoch: u32) -> RemoteDescriptor;

    /// See [`Fabric::direct`](super::Fabric::direct).
    fn direct(_fabric: &mut Connections<Self>) -> Option<&mut dyn DirectPath> {
        None
    }

    /// The remote descriptor of a receive into `destination`, if that is on the direct path.
    #[inline]
    fn direct_descriptor(_id: WorkRequestId, _destination: KeyedRange) -> Option<RemoteDescriptor> {
        None
    }

    /// Starts a put if either of its ends is on the direct path, and returns whether it has. Such a put is not in the
    /// transfer table.
    #[inline]
    fn put_direct(
        &mut self,
        _peer: EndpointId,
        _id: WorkRequestId,
        _header: &Header,
        _source: KeyedRange,
    ) -> bool {
        false
    }

    /// Lets go of the open transfer `id` if that is possible now, and returns whether it was. See
    /// [`Fabric::cancel`](super::Fabric::cancel).
    fn cancel(peer: &mut Peer<Self>, id: WorkRequestId, role: &TransferRole, peer_is_done: bool) -> bool;

    /// Hands as much of the queue to the kernel or the adapter as it takes. An error ends the connection.
    fn flush(
        &self,
        peer: EndpointId,
        connection: &mut Self::Connection,
        stream: &TcpStream,
        queue: &mut Self::Queue,
        transfers: &mut TransferTable,
    ) -> io::Result<()>;

    /// Receives and completes a bounded amount, and calls [`Connections::poll_setup`] if the set-up is readable.
    fn poll(fabric: &mut Connections<Self>, inbox: &mut Inbox);

    /// Asks for whatever acknowledgements [`is_drained`](Self::is_drained) is waiting for.
    fn request_acknowledgements(_fabric: &mut Connections<Self>) {}

    /// Prepares for the driver to sleep on [`fd`](Self::fd). Returns false if a poll is due at once.
    fn arm(_fabric: &mut Connections<Self>) -> bool {
        true
    }

    /// See [`Fabric::on_readable`](super::Fabric::on_readable).
    fn on_readable(&mut self) {}

    /// Readable when a poll is due, which includes whenever the set-up's descriptor is readable.
    fn fd(&self) -> BorrowedFd<'_>;
}
