//! The open transfers of one fabric: the puts that it is sending, and the puts that it expects.
//!
//! The table owns each transfer's buffer, and drops it before it reports the transfer's end. The TCP queues hold only
//! ids and look the buffer up for each system call, so they cannot touch memory that the driver has taken back.

use outboard_proto::{Header, RemoteDescriptor};

use super::sys::{ReceiveBuffer, SendBuffer};
use super::{EndpointId, Event, Inbox};
use outboard_proto::WorkRequestId;

/// One open transfer.
pub(super) struct Transfer {
    pub peer: EndpointId,
    pub role: TransferRole,
}

/// This agent's part in a transfer.
pub(super) enum TransferRole {
    Send(SendBuffer),
    Receive(PostedReceive),
}

/// A buffer that waits for one put.
pub(super) struct PostedReceive {
    pub buffer: ReceiveBuffer,
    /// The remote descriptor that the sender was given, and must repeat in the put's header.
    pub descriptor: RemoteDescriptor,
    /// The data of a zero-copy put is in the buffer, and the sender has yet to confirm it.
    pub awaits_confirmation: bool,
}

#[derive(Default)]
pub(super) struct TransferTable {
    /// Indexed by [`WorkRequestId`].
    open: Vec<Option<Transfer>>,
    /// The number of posted receives, indexed by [`EndpointId`].
    receives_by_peer: Vec<u32>,
    /// Puts that no longer need their source, and stay open until the next poll reports that.
    sent: Vec<WorkRequestId>,
}

impl TransferTable {
    #[inline]
    pub fn open_send(&mut self, id: WorkRequestId, peer: EndpointId, buffer: SendBuffer) {
        self.open(id, Transfer { peer, role: TransferRole::Send(buffer) });
    }

    /// Posts a receive, whose id is in `descriptor`.
    #[inline]
    pub fn open_receive(&mut self, descriptor: RemoteDescriptor, peer: EndpointId, buffer: ReceiveBuffer) {
        let role = TransferRole::Receive(PostedReceive { buffer, descriptor, awaits_confirmation: false });
        self.open(descriptor.work_id, Transfer { peer, role });
        *entry(&mut self.receives_by_peer, peer.0) += 1;
    }

    #[inline]
    fn open(&mut self, id: WorkRequestId, transfer: Transfer) {
        self.close(id);
        *entry(&mut self.open, id.0) = Some(transfer);
    }

    #[inline]
    pub fn get(&self, id: WorkRequestId) -> Option<&Transfer> {
        self.open.get(id.0 as usize)?.as_ref()
    }

    /// The source of an open put.
    #[inline]
    pub fn send_buffer(&self, id: WorkRequestId) -> Option<&SendBuffer> {
        match &self.get(id)?.role {
            TransferRole::Send(buffer) => Some(buffer),
            TransferRole::Receive(_) => None,
        }
    }

    #[inline]
    pub fn has_receives_from(&self, peer: EndpointId) -> bool {
        self.receives_by_peer.get(peer.0 as usize).is_some_and(|&count| count > 0)
    }

    /// The receive for the put that `peer` announces with `header`, which is not trusted. The peer, the length and
    /// the whole remote descriptor must match, since the id alone may have been reused.
    #[inline]
    pub fn matching_receive(&mut self, peer: EndpointId, header: &Header) -> Option<&mut PostedReceive> {
        let transfer = self.open.get_mut(header.remote.work_id.index())?.as_mut()?;
        let TransferRole::Receive(receive) = &mut transfer.role else { return None };
        let matches = transfer.peer == peer
            && receive.descriptor == header.remote
            && receive.buffer.span().len() == header.bytes as usize;
        matches.then_some(receive)
    }

    /// Ends the receive that matches `header` and reports it. Returns false if there is none.
    #[inline]
    pub fn complete_receive(&mut self, peer: EndpointId, header: Header, inbox: &mut Inbox) -> bool {
        let is_expected = self.matching_receive(peer, &header).is_some();
        if is_expected {
            self.close(header.remote.work_id);
            inbox.events.push(Event::PutReceived { peer, header });
        }
        is_expected
    }

    /// Ends a put and reports it.
    #[inline]
    pub fn complete_send(&mut self, id: WorkRequestId, inbox: &mut Inbox) {
        self.close(id);
        inbox.events.push(Event::Sent { work_id: id });
    }

    /// Has [`report_sent`](Self::report_sent) complete a put. This is for code that runs outside a poll.
    #[inline]
    pub fn complete_send_later(&mut self, id: WorkRequestId) {
        self.sent.push(id);
    }

    pub fn has_unreported(&self) -> bool {
        !self.sent.is_empty()
    }

    #[inline]
    pub fn report_sent(&mut self, inbox: &mut Inbox) {
        for index in 0..self.sent.len() {
            self.complete_send(self.sent[index], inbox);
        }
        self.sent.clear();
    }

    /// Ends a transfer without an event.
    pub fn cancel(&mut self, id: WorkRequestId) {
        self.close(id);
        self.sent.retain(|&sent| sent != id);
    }

    /// Ends every transfer with `peer`. The puts that were sent are still reported, and the others get no event.
    pub fn cancel_all(&mut self, peer: EndpointId, inbox: &mut Inbox) {
        self.report_sent(inbox);
        for transfer in &mut self.open {
            transfer.take_if(|transfer| transfer.peer == peer);
        }
        *entry(&mut self.receives_by_peer, peer.0) = 0;
    }

    #[inline]
    fn close(&mut self, id: WorkRequestId) {
        let closed = self.open.get_mut(id.0 as usize).and_then(Option::take);
        if let Some(Transfer { peer, role: TransferRole::Receive(_) }) = closed {
            self.receives_by_peer[peer.0 as usize] -= 1;
        }
    }
}

/// The element at `index`. The list grows to hold it.
#[inline]
fn entry<T: Default>(list: &mut Vec<T>, index: u32) -> &mut T {
    if list.len() <= index as usize {
        list.resize_with(index as usize + 1, T::default);
    }
    &mut list[index as usize]
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: EndpointId = EndpointId(0);
    const B: EndpointId = EndpointId(5);

    /// Posts an empty receive, and returns the header of the put that fills it.
    fn post(table: &mut TransferTable, peer: EndpointId, work_id: WorkRequestId, address: u64) -> Header {
        let remote = RemoteDescriptor { address, key: 9, work_id };
        table.open_receive(remote, peer, ReceiveBuffer::EMPTY);
        Header { remote, ..Header::default() }
    }

    #[test]
    fn a_receive_completes_once_and_only_for_the_put_that_was_granted() {
        let (mut table, mut inbox) = (TransferTable::default(), Inbox::default());
        let good = post(&mut table, A, WorkRequestId(3), 100);
        table.open_send(WorkRequestId(2), A, SendBuffer::EMPTY);
        let with = |remote| Header { remote, ..good };
        for (peer, header) in [
            (B, good),
            (A, Header { bytes: 1, ..good }),
            (A, with(RemoteDescriptor { address: 101, ..good.remote })),
            (A, with(RemoteDescriptor { key: 8, ..good.remote })),
            (A, with(RemoteDescriptor { work_id: WorkRequestId(2), ..good.remote })),
            (A, with(RemoteDescriptor { work_id: WorkRequestId(u32::MAX), ..good.remote })),
        ] {
            assert!(!table.complete_receive(peer, header, &mut inbox), "{header:?}");
        }
        assert!(table.has_receives_from(A) && !table.has_receives_from(B));
        assert!(table.complete_receive(A, good, &mut inbox) && !table.complete_receive(A, good, &mut inbox));
        assert!(
            matches!(inbox.events[..], [Event::PutReceived { peer: A, .. }]) && !table.has_receives_from(A)
        );
    }

    #[test]
    fn a_put_for_a_cancelled_receive_does_not_fill_the_next_one_with_its_id() {
        let mut table = TransferTable::default();
        let stale = post(&mut table, A, WorkRequestId(3), 100);
        table.cancel(WorkRequestId(3));
        let fresh = post(&mut table, A, WorkRequestId(3), 101);
        assert!(table.matching_receive(A, &stale).is_none() && table.matching_receive(A, &fresh).is_some());
    }

    #[test]
    fn a_sent_put_is_reported_by_the_next_poll_unless_it_was_cancelled() {
        let (mut table, mut inbox) = (TransferTable::default(), Inbox::default());
        for id in [1, 2].map(WorkRequestId) {
            table.open_send(id, A, SendBuffer::EMPTY);
            table.complete_send_later(id);
        }
        table.cancel(WorkRequestId(1));
        assert!(table.has_unreported());
        table.report_sent(&mut inbox);
        assert!(matches!(inbox.events[..], [Event::Sent { work_id: WorkRequestId(2) }]));
        assert!(!table.has_unreported() && table.get(WorkRequestId(2)).is_none());
    }

    #[test]
    fn a_lost_peer_takes_only_its_own_transfers_with_it() {
        let (mut table, mut inbox) = (TransferTable::default(), Inbox::default());
        post(&mut table, A, WorkRequestId(0), 100);
        post(&mut table, B, WorkRequestId(1), 101);
        for (id, peer) in [(2, A), (3, A), (4, B)] {
            table.open_send(WorkRequestId(id), peer, SendBuffer::EMPTY);
        }
        table.complete_send_later(WorkRequestId(3));
        table.cancel_all(A, &mut inbox);
        assert!(matches!(inbox.events[..], [Event::Sent { work_id: WorkRequestId(3) }]));
        assert_eq!(
            [0, 1, 2, 3, 4].map(|id| table.get(WorkRequestId(id)).is_some()),
            [false, true, false, false, true]
        );
        assert!(!table.has_receives_from(A) && table.has_receives_from(B));
    }
}
