//! The queue pairs that teams have of their own, for the direct path.
//!
//! Only the destruction of a queue pair stops a peer's adapter from writing, and a write with a revoked key breaks its
//! queue pair. A transfer that touches a rank's buffer therefore never uses the connection that all teams share.
//!
//! The two ends do the same, so it does not matter if both start at once. Their messages use the shared connection.
//!
//! | State | Event | Next state |
//! |---|---|---|
//! | None | The driver wants the route, or the peer's offer arrives, and the quota has room | Queued |
//! | Queued | The shared connection is open, and no other queue pair is being created | Creating |
//! | Creating | The queue pair exists. This end sends its address in an *offer* | Offered |
//! | Offered | The peer's offer has arrived | Connecting |
//! | Connecting | The queue pair can receive. This end says that it is *ready* | Connected |
//! | Any | Either end refuses, or the queue pair fails | Closed |
//!
//! A route is open when this end is connected and the peer is ready. A closed route is not opened again while the
//! shared connection lasts, so a clear-to-send cannot outlive the queue pair that it was meant for.
//!
//! Creating, connecting and destroying wait for the
//! adapter's firmware, and happen on two other threads, so that a fence never waits for a slow connect.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{io, mem};

use outboard_proto::{FrameKind, Header, WorkRequestId};
use rustix::event::EventfdFlags;
use zerocopy::{FromBytes, IntoBytes};

use super::connection::{Outbox, QueuePairInfo, VerbsConnection};
use super::ring::FEWEST_UNITS;
use super::{new_queue, pairs_per_queue};
use crate::device_thread::DeviceThread;
use crate::fabric::transfers::TransferTable;
use crate::fabric::{EndpointId, Event, Inbox, TeamRoute};
use crate::verbs::event_set::EventSet;
use crate::verbs::raw::{
    Buffer, CompletionQueue, Done, Finished, ProtectionDomain, Registration, Remote, SendOperation,
};
use crate::verbs::send_queue::Signal;
use crate::{KeyedRange, Span};

/// Set in the tag of a team's queue pair. The bits below it count up.
pub(super) const TEAM_TAG: u32 = 1 << 30;

/// The tags of the set-up's messages. Only an offer has a payload.
const OFFER: u64 = 0;
const READY: u64 = 1;
const REFUSAL: u64 = 2;

/// A share of the quota, which lasts until its queue pair has been destroyed.
type Permit = Arc<()>;

/// The fields are dropped in this order.
struct OwnConnection {
    connection: VerbsConnection,
    _permit: Permit,
}

enum State {
    Queued(Permit),
    Creating,
    Offered(Box<OwnConnection>),
    Connecting,
    Connected(Box<OwnConnection>),
    Closed,
}

struct Pair {
    route: TeamRoute,
    state: State,
    /// This end's offer.
    offer: Option<QueuePairInfo>,
    /// The peer's offer.
    remote: Option<QueuePairInfo>,
    is_peer_ready: bool,
    outbox: Outbox,
    /// The open copies of a loopback.
    copies: Vec<WorkRequestId>,
}

impl Pair {
    #[inline]
    fn is_open(&self) -> bool {
        self.is_peer_ready && matches!(self.state, State::Connected(_))
    }
}

/// What one of the threads has done.
enum Report {
    /// `new_queue` is a completion queue that had to be made for the queue pair.
    Created {
        tag: u32,
        result: io::Result<Box<OwnConnection>>,
        new_queue: Option<Arc<CompletionQueue>>,
        epoch: u32,
    },
    Connected {
        tag: u32,
        result: io::Result<Box<OwnConnection>>,
    },
    Fenced {
        team: u64,
        copies: Vec<WorkRequestId>,
    },
}

/// What a team's queue pair needs to know of the shared connection to its peer.
#[derive(Clone, Copy)]
pub(super) struct SharedConnection {
    /// What the peer has said of its end.
    pub remote: QueuePairInfo,
    /// The epoch of this end.
    pub epoch: u32,
}

pub(super) struct TeamPairs {
    /// By tag.
    pairs: BTreeMap<u32, Pair>,
    /// The tag of each route, by its team and the number of its peer.
    tags: BTreeMap<(u64, Option<u32>), u32>,
    last_tag: u32,
    fenced_teams: BTreeSet<u64>,
    /// The tags of the pairs that are queued, and of some that have been closed since.
    queued: VecDeque<u32>,
    is_creating: bool,
    /// Each share of the quota is a clone of this.
    permits: Permit,
    quota: usize,
    /// The messages and the events that the next poll must pass on.
    pub messages: Vec<(EndpointId, Header, Vec<u8>)>,
    events: Vec<Event>,
    /// Whether a pair has been queued since the last poll.
    has_new_work: bool,
    opening_thread: DeviceThread,
    closing_thread: DeviceThread,
    reporter: Sender<Report>,
    reports: Receiver<Report>,
    awaited_reports: u32,
    /// An eventfd that the threads write after each report.
    doorbell: Arc<OwnedFd>,
    domain: Arc<ProtectionDomain>,
    pool: Buffer,
}

fn route_key(team: u64, peer: Option<EndpointId>) -> (u64, Option<u32>) {
    (team, peer.map(|peer| peer.0))
}

impl TeamPairs {
    pub fn start(domain: &Arc<ProtectionDomain>, pool: &Buffer, quota: u32) -> io::Result<Self> {
        let (reporter, reports) = mpsc::channel();
        Ok(Self {
            pairs: BTreeMap::new(),
            tags: BTreeMap::new(),
            last_tag: u32::MAX - 2,
            fenced_teams: BTreeSet::new(),
            queued: VecDeque::new(),
            is_creating: false,
            permits: Permit::default(),
            quota: quota as usize,
            messages: Vec::new(),
            events: Vec::new(),
            has_new_work: false,
            opening_thread: DeviceThread::start("ob-team-pairs")?,
            closing_thread: DeviceThread::start("ob-fence")?,
            reporter,
            reports,
            awaited_reports: 0,
            doorbell: Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
            domain: domain.clone(),
            pool: pool.clone(),
        })
    }

    /// Readable when a thread has a report, until [`clear_fd`](Self::clear_fd).
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    pub fn clear_fd(&self) {
        let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pairs.is_empty()
    }

    /// Whether [`advance`](Self::advance) has work that [`fd`](Self::fd) does not show.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.has_new_work || !self.events.is_empty() || !self.messages.is_empty()
    }

    /// Whether [`advance`](Self::advance) may find anything to do.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.awaited_reports != 0 || !self.queued.is_empty() || self.is_due()
    }

    /// See [`DirectPath::open`](crate::fabric::DirectPath::open).
    #[inline]
    pub fn open(&mut self, route: TeamRoute) -> bool {
        self.find_or_queue(route).is_some_and(|tag| self.pairs[&tag].is_open())
    }

    /// The tag of `route`. A new route is queued, unless its team is fenced or the quota is used up.
    #[inline]
    fn find_or_queue(&mut self, route: TeamRoute) -> Option<u32> {
        let key = route_key(route.team, route.peer);
        if let Some(&tag) = self.tags.get(&key) {
            return Some(tag);
        } else if Arc::strong_count(&self.permits) > self.quota || self.fenced_teams.contains(&route.team) {
            return None;
        }
        let tag = loop {
            self.last_tag = self.last_tag.wrapping_add(1);
            let tag = TEAM_TAG | (self.last_tag % TEAM_TAG);
            if !self.pairs.contains_key(&tag) {
                break tag;
            }
        };
        let (state, outbox) = (State::Queued(self.permits.clone()), Outbox::default());
        self.pairs.insert(
            tag,
            Pair {
                route,
                state,
                offer: None,
                remote: None,
                is_peer_ready: false,
                outbox,
                copies: Vec::new(),
            },
        );
        self.tags.insert(key, tag);
        self.queued.push_back(tag);
        self.has_new_work = true;
        Some(tag)
    }

    fn pair(&mut self, tag: u32) -> &mut Pair {
        self.pairs.get_mut(&tag).expect("the pair is listed")
    }

    fn send(&mut self, route: TeamRoute, tag: u64, payload: &[u8]) {
        let (kind, bytes) = (FrameKind::DirectSetup as u8, payload.len() as u32);
        let header = Header { kind, bytes, team: route.team, from: route.own_node, tag, ..Header::default() };
        self.messages.extend(route.peer.map(|peer| (peer, header, payload.to_vec())));
    }

    /// See [`DirectPath::on_setup_message`](crate::fabric::DirectPath::on_setup_message).
    pub fn on_message(&mut self, route: TeamRoute, header: &Header, payload: &[u8]) {
        let known = self.tags.get(&route_key(route.team, route.peer)).copied();
        match (header.tag, known) {
            (OFFER, _) => {
                let offer = QueuePairInfo::read_from_prefix(payload).ok().map(|(offer, _)| offer);
                match offer.and_then(|offer| Some((offer, self.find_or_queue(route)?))) {
                    Some((offer, tag)) if !matches!(self.pairs[&tag].state, State::Closed) => {
                        // The peer has dropped this end's earlier offer if it did not have the team yet.
                        if let Pair { offer: Some(own), remote: None, .. } = *self.pair(tag) {
                            self.send(route, OFFER, own.as_bytes());
                        }
                        self.pair(tag).remote.get_or_insert(offer);
                        self.connect_if_offered(tag);
                    }
                    _ => self.send(route, REFUSAL, &[]),
                }
            }
            (READY, Some(tag)) => self.pair(tag).is_peer_ready = true,
            (REFUSAL, Some(tag)) => self.close(tag),
            _ => {}
        }
    }

    /// Has a thread run `job`, and report its result.
    fn start_job(&mut self, is_closing: bool, job: impl FnOnce() -> Report + Send + 'static) {
        let (reporter, doorbell) = (self.reporter.clone(), self.doorbell.clone());
        self.awaited_reports += 1;
        if is_closing { &self.closing_thread } else { &self.opening_thread }.run(move || {
            let _ = reporter.send(job());
            let _ = rustix::io::write(&doorbell, 1u64.as_bytes());
        });
    }

    /// Takes the threads' reports, starts to create the next queue pair, and passes on the events. `shared` describes the
    /// shared connection to a peer, if that is open.
    #[cold]
    pub fn advance(
        &mut self,
        queues: &mut EventSet,
        shared: impl Fn(EndpointId) -> Option<SharedConnection>,
        inbox: &mut Inbox,
    ) {
        while let Ok(report) = self.reports.try_recv() {
            self.awaited_reports -= 1;
            match report {
                Report::Created { tag, result, new_queue, epoch } => {
                    self.is_creating = false;
                    match new_queue.map_or(Ok(()), |queue| queues.add_queue(queue)) {
                        Ok(()) => self.on_created(tag, result, epoch),
                        Err(error) => {
                            self.closing_thread.dispose(result);
                            self.on_created(tag, Err(error), epoch);
                        }
                    }
                }
                Report::Connected { tag, result } => self.on_connected(tag, result),
                Report::Fenced { team, copies } => {
                    self.events.extend(copies.into_iter().map(|work_id| Event::Copied { work_id }));
                    self.events.push(Event::Fenced { team });
                }
            }
        }
        for _ in 0..self.queued.len() {
            let Some(tag) = self.queued.pop_front_if(|_| !self.is_creating) else { break };
            let Some(Pair { route, state: State::Queued(_), .. }) = self.pairs.get(&tag) else { continue };
            match route.peer.map(&shared) {
                Some(None) => self.queued.push_back(tag),
                Some(Some(shared)) if !shared.remote.has_team_pairs() => self.close(tag),
                shared => self.create(tag, queues, shared.flatten()),
            }
        }
        self.has_new_work = false;
        inbox.events.append(&mut self.events);
    }

    fn create(&mut self, tag: u32, queues: &EventSet, shared: Option<SharedConnection>) {
        let State::Queued(permit) = mem::replace(&mut self.pair(tag).state, State::Creating) else {
            unreachable!("only a queued pair is created");
        };
        let (domain, pool) = (self.domain.clone(), self.pool.clone());
        let queue = queues.queue_with_room(pairs_per_queue(&domain.adapter) as usize);
        self.is_creating = true;
        self.start_job(false, move || {
            let (is_new, queue) = (queue.is_none(), queue.map_or_else(|| new_queue(&domain.adapter), Ok));
            let new_queue = queue.as_ref().ok().filter(|_| is_new).cloned();
            let remote = shared.as_ref().map(|shared| &shared.remote);
            // A team can do without its own queue pair, whose rings are small beside the room that is kept.
            let result = Registration::require_spare_room(0)
                .and(queue)
                .and_then(|queue| VerbsConnection::new(&domain, &queue, &pool, FEWEST_UNITS, tag, remote));
            let result = result.map(|connection| Box::new(OwnConnection { connection, _permit: permit }));
            Report::Created { tag, result, new_queue, epoch: shared.map_or(0, |shared| shared.epoch) }
        });
    }

    /// The connection in a job's result, unless the job has failed or its pair has been closed meanwhile.
    fn take_result(
        &mut self,
        tag: u32,
        result: io::Result<Box<OwnConnection>>,
    ) -> Option<Box<OwnConnection>> {
        let route =
            self.pairs.get(&tag).filter(|pair| !matches!(pair.state, State::Closed)).map(|pair| pair.route);
        match (result, route) {
            (Ok(own), Some(_)) => return Some(own),
            // No fence waits for this one. This end has not said that it is ready, so the peer sends it nothing.
            (Ok(own), None) => self.closing_thread.dispose(own),
            (Err(error), Some(route)) => {
                tracing::warn!(%error, "a team stages its data for a peer, since it has no queue pair of its own");
                self.close(tag);
                self.send(route, REFUSAL, &[]);
            }
            (Err(_), None) => {}
        }
        None
    }

    fn on_created(&mut self, tag: u32, result: io::Result<Box<OwnConnection>>, epoch: u32) {
        let Some(own) = self.take_result(tag, result) else { return };
        let (offer, pair) = (own.connection.local_info(epoch, true), self.pair(tag));
        let route = pair.route;
        (pair.state, pair.offer) = (State::Offered(own), Some(offer));
        if route.peer.is_none() {
            (pair.remote, pair.is_peer_ready) = (Some(offer), true);
        }
        self.send(route, OFFER, offer.as_bytes());
        self.connect_if_offered(tag);
    }

    fn connect_if_offered(&mut self, tag: u32) {
        let pair = self.pair(tag);
        match (mem::replace(&mut pair.state, State::Connecting), pair.remote) {
            (State::Offered(mut own), Some(remote)) => self.start_job(false, move || Report::Connected {
                tag,
                result: own.connection.connect(&remote, false).map(|()| own),
            }),
            (state, _) => pair.state = state,
        }
    }

    fn on_connected(&mut self, tag: u32, result: io::Result<Box<OwnConnection>>) {
        let Some(mut own) = self.take_result(tag, result) else { return };
        // Nothing is queued until the route is open.
        own.connection.allow_sending();
        self.pair(tag).state = State::Connected(own);
        self.send(self.pairs[&tag].route, READY, &[]);
    }

    /// Closes a route for good. If it was open, its team must fail.
    fn close(&mut self, tag: u32) {
        let pair = self.pair(tag);
        let (was_open, TeamRoute { team, peer, .. }) = (pair.is_open(), pair.route);
        let state = mem::replace(&mut pair.state, State::Closed);
        self.closing_thread.dispose(state);
        self.events.extend(was_open.then_some(Event::DirectPathBroken { team, peer }));
    }

    /// Calls `act` on a connected pair, and then posts what waits. An error closes the route.
    #[inline]
    fn drive(
        &mut self,
        tag: u32,
        act: impl FnOnce(&mut VerbsConnection, &mut Outbox, &mut Vec<WorkRequestId>) -> io::Result<()>,
    ) {
        let Some(Pair { state: State::Connected(own), outbox, copies, route, .. }) = self.pairs.get_mut(&tag)
        else {
            return;
        };
        if let Err(error) =
            act(&mut own.connection, outbox, copies).and_then(|()| own.connection.flush(outbox))
        {
            tracing::warn!(team = %outboard_proto::TeamId(route.team), %error, "a team's own queue pair has failed");
            // The peer may have put already, even if its word that it is ready has not been handled here.
            self.pair(tag).is_peer_ready = true;
            self.close(tag);
        }
    }

    /// Queues a put for the team that `header` names.
    #[inline]
    pub fn put(
        &mut self,
        peer: EndpointId,
        id: WorkRequestId,
        header: &Header,
        source: Span,
        local_key: Option<u32>,
    ) {
        match self.tags.get(&route_key(header.team, Some(peer))) {
            Some(&tag) if self.pairs[&tag].is_open() => self.drive(tag, |_, outbox, _| {
                outbox.push_put(header, id, source, local_key);
                Ok(())
            }),
            // The route has broken, or a faulty peer has named a rank's buffer without one.
            _ => self.events.push(Event::DirectPathBroken { team: header.team, peer: Some(peer) }),
        }
    }

    /// See [`DirectPath::copy`](crate::fabric::DirectPath::copy). It is a READ, whose completion shows that the data is in
    /// place.
    pub fn copy(&mut self, team: u64, id: WorkRequestId, from: KeyedRange, to: KeyedRange) {
        let [source, target] = [from, to].map(|range| range.direct_keys.expect("the range has direct keys"));
        let read =
            SendOperation::ReadWithKey(Remote::new(from.span.start() as u64, source.remote), target.local);
        let tag = self.tags[&route_key(team, None)];
        // If the loopback has broken, the fence ends the copy.
        self.pair(tag).copies.push(id);
        self.drive(tag, |connection, _, _| {
            connection.send_queue.push(read, to.span, Signal::Completes(id));
            Ok(())
        });
    }

    /// Handles a work completion whose tag is a team's. Those that a destroyed queue pair has left behind are dropped.
    #[inline]
    pub fn on_completion(&mut self, finished: Finished, transfers: &mut TransferTable, inbox: &mut Inbox) {
        let Some(peer) = self.pairs.get(&finished.tag).map(|pair| pair.route.peer) else { return };
        self.drive(finished.tag, |connection, _, copies| {
            match (finished.result.map_err(|failure| io::Error::other(failure.to_string()))?, peer) {
                (Done::Sent { id }, Some(_)) => {
                    inbox.events.extend(
                        connection.send_queue.on_completion(id).map(|work_id| Event::Sent { work_id }),
                    );
                }
                (Done::Sent { id }, None) => {
                    if let Some(work_id) = connection.send_queue.on_completion(id) {
                        copies.retain(|&open| open != work_id);
                        inbox.events.push(Event::Copied { work_id });
                    }
                }
                (Done::Received { immediate, .. }, Some(peer)) => {
                    connection.receive_batch(peer, immediate, transfers, inbox)?;
                }
                (Done::Received { .. }, None) => {}
            }
            Ok(())
        });
    }

    /// Closes every route, after a failure of the device or of a completion queue.
    pub fn close_all(&mut self) {
        self.pairs.keys().copied().collect::<Vec<_>>().into_iter().for_each(|tag| self.close(tag));
    }

    fn take_pairs_of(&mut self, team: u64) -> Vec<Pair> {
        let tags = self.tags.extract_if((team, None)..=(team, Some(u32::MAX)), |_, _| true);
        tags.filter_map(|(_, tag)| self.pairs.remove(&tag)).collect()
    }

    /// See [`DirectPath::fence`](crate::fabric::DirectPath::fence).
    pub fn fence(&mut self, team: u64) -> bool {
        self.fenced_teams.insert(team);
        let pairs = self.take_pairs_of(team);
        let has_none = pairs.is_empty();
        if !has_none {
            // The thread works in order, so it has also destroyed the queue pairs of the routes that were closed earlier.
            self.start_job(true, move || Report::Fenced {
                team,
                copies: pairs.into_iter().flat_map(|pair| pair.copies).collect(),
            });
        }
        has_none
    }

    /// See [`DirectPath::remove`](crate::fabric::DirectPath::remove).
    pub fn remove(&mut self, team: u64) {
        self.fenced_teams.remove(&team);
        self.messages.retain(|(_, header, _)| header.team != team);
        let pairs = self.take_pairs_of(team);
        if !pairs.is_empty() {
            self.closing_thread.dispose(pairs);
        }
    }

    /// See [`DirectPath::forget_peer`](crate::fabric::DirectPath::forget_peer).
    pub fn forget_peer(&mut self, peer: EndpointId) {
        self.messages.retain(|(to, ..)| *to != peer);
        let tags = self.tags.extract_if(.., |(_, other), _| *other == Some(peer.0));
        tags.filter_map(|(_, tag)| self.pairs.remove(&tag))
            .for_each(|pair| self.closing_thread.dispose(pair));
    }
}

/// A driver that ends hands all memory back, so no queue pair may outlive it.
impl Drop for TeamPairs {
    fn drop(&mut self) {
        self.opening_thread.wait();
        self.closing_thread.wait();
    }
}
