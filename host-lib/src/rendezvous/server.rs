//! The listener's side of a rendezvous. Rank 0 hears from every rank, and any other rank only from its children.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use outboard_proto::Ranks;
use rustix::event::{PollFd, PollFlags};

use super::address::{Endpoint, Listener};
use super::connection::{Connection, GREETING, HANDSHAKE_TIMEOUT, Hello, Message, poll_until};
use super::wait::Wait;
use super::{Participant, tree};

/// The most connections that are open and have not yet said which rank they are.
const MAX_CALLERS: usize = 128;
/// The shortest time between two reports to the children of whom the listener waits for.
const REPORT_PERIOD: Duration = Duration::from_millis(50);

struct Server<'a> {
    participant: &'a Participant,
    wait: Wait,
    /// The connections whose hello is due, and by when.
    callers: Vec<(Connection, Instant)>,
    /// The connections of the children that have arrived. Those of other ranks are closed after one answer.
    children: BTreeMap<usize, Connection>,
    /// The nonce and the listener of each rank that has arrived.
    arrivals: HashMap<usize, (u64, Option<Endpoint>)>,
    /// The ranks that have not arrived.
    missing: BTreeSet<usize>,
    /// The ranks that are not children, and have not been told where their parents listen.
    unplaced: BTreeSet<usize>,
    /// The ranks that the last report named, and when the next may be sent.
    reported: Ranks,
    next_report: Instant,
    /// What differed in the last caller that belonged to another job.
    other_job: Option<String>,
}

/// Waits until every expected rank has called, and returns the connections to this rank's children in rank order.
pub fn accept_ranks(
    participant: &Participant,
    listener: Listener,
    wait: Wait,
) -> Result<Vec<Connection>, String> {
    let Participant { rank, size, .. } = *participant;
    let children: BTreeSet<usize> =
        tree::children(&tree::locate(rank, size).1).map(|child| child.start).collect();
    let missing = if rank == 0 { (1..size).collect() } else { children.clone() };
    let mut server = Server {
        participant,
        wait,
        callers: Vec::new(),
        children: BTreeMap::new(),
        arrivals: HashMap::new(),
        unplaced: &missing - &children,
        missing,
        reported: Ranks::default(),
        next_report: Instant::now(),
        other_job: None,
    };
    let result = server.run(&listener);
    // No rank learns the outcome while the listener is open, so its next rendezvous cannot reach this one.
    drop(listener);
    for child in server.children.values_mut() {
        match &result {
            // If the child has left, the first allgather says so.
            Ok(()) => _ = child.send(&Message::AllArrived { parent: None }, server.wait.deadline()),
            Err(reason) => child.send_failure(reason),
        }
    }
    result.map(|()| server.children.into_values().collect())
}

impl Server<'_> {
    fn run(&mut self, listener: &Listener) -> Result<(), String> {
        while !(self.missing.is_empty() && self.unplaced.is_empty()) {
            self.report();
            let awaited = match &self.other_job {
                Some(difference) => {
                    format!(
                        "{}; a rank of another job, with another {difference}, was refused",
                        self.reported
                    )
                }
                None => self.reported.to_string(),
            };
            self.wait.check(&awaited)?;
            let (ready_callers, closed_child) =
                self.poll(listener).map_err(|error| format!("cannot wait for the other ranks: {error}"))?;
            if let Some(child) = closed_child {
                return Err(format!("rank {child} left during the wait for {}", self.awaited()));
            }
            for ((mut caller, deadline), is_ready) in
                std::mem::take(&mut self.callers).into_iter().zip(ready_callers)
            {
                match if is_ready { caller.try_receive(0) } else { Err(ErrorKind::WouldBlock.into()) } {
                    Ok(Message::Hello(hello)) => self.on_hello(caller, hello)?,
                    Err(error) if error.kind() == ErrorKind::WouldBlock && Instant::now() < deadline => {
                        self.callers.push((caller, deadline));
                    }
                    _ => {}
                }
            }
            self.accept(listener).map_err(|error| format!("cannot accept a connection: {error}"))?;
        }
        Ok(())
    }

    /// The ranks that keep the rendezvous from ending.
    fn awaited(&self) -> Ranks {
        let ranks = if self.missing.is_empty() { &self.unplaced } else { &self.missing };
        ranks.iter().map(|&rank| rank as u32).collect()
    }

    /// Tells the children whom the listener waits for, if that has changed and the last report is old enough.
    fn report(&mut self) {
        if Instant::now() < self.next_report {
            return;
        }
        self.next_report = Instant::now() + REPORT_PERIOD;
        let awaited = self.awaited();
        if awaited != self.reported {
            for child in self.children.values_mut() {
                child.send(&Message::Waiting(awaited.clone()), self.wait.deadline()).ok();
            }
            self.reported = awaited;
        }
    }

    /// Sleeps until there is something to do. Returns whether each caller has sent something, and a child that has left.
    fn poll(&self, listener: &Listener) -> io::Result<(Vec<bool>, Option<usize>)> {
        let connections = self.callers.iter().map(|(caller, _)| caller).chain(self.children.values());
        let mut sockets: Vec<_> =
            connections.map(|connection| PollFd::new(&connection.stream, PollFlags::IN)).collect();
        if self.callers.len() < MAX_CALLERS {
            sockets.push(PollFd::new(&listener.socket, PollFlags::IN));
        }
        poll_until(&mut sockets, self.wait.next_check().min(self.next_report))?;
        let mut ready = sockets.iter().map(|socket| !socket.revents().is_empty());
        let callers = ready.by_ref().take(self.callers.len()).collect();
        // A child sends nothing between its hello and the end of the rendezvous.
        Ok((
            callers,
            self.children.keys().zip(ready).find_map(|(&child, is_ready)| is_ready.then_some(child)),
        ))
    }

    fn accept(&mut self, listener: &Listener) -> io::Result<()> {
        while self.callers.len() < MAX_CALLERS
            && let Some(mut caller) = listener.accept()?
        {
            if caller.send(&Message::Greeting(GREETING), Instant::now()).is_ok() {
                self.callers.push((caller, Instant::now() + HANDSHAKE_TIMEOUT));
            }
        }
        Ok(())
    }

    fn on_hello(&mut self, mut caller: Connection, hello: Hello) -> Result<(), String> {
        let Hello { rank, nonce, job, listener } = hello;
        let now = Instant::now();
        if let Some(difference) = self.participant.job.difference(&job) {
            caller.send(&Message::OtherJob(difference.into()), now).ok();
            self.other_job = Some(difference.into());
            return Ok(());
        }
        if self.missing.remove(&rank) {
            self.arrivals.insert(rank, (nonce, listener));
        } else if rank >= self.participant.size {
            return Ok(());
        } else if self.arrivals.get(&rank).is_none_or(|(first_nonce, _)| *first_nonce != nonce) {
            // Nothing tells which of the two belongs with the other ranks, so neither may join them.
            let reason = format!(
                "two processes are rank {rank}; give each process its own rank, and each job its own \
                 OUTBOARD_RENDEZVOUS or OUTBOARD_JOB"
            );
            caller.send_failure(&reason);
            return Err(reason);
        }

        let parent = tree::locate(rank, self.participant.size).0;
        if parent == Some(self.participant.rank) {
            caller.send(&Message::Waiting(self.reported.clone()), now).ok();
            self.children.insert(rank, caller);
        } else if !self.missing.is_empty() {
            caller.send(&Message::Waiting(self.reported.clone()), now).ok();
        } else {
            let parent = parent.and_then(|parent| self.arrivals.get(&parent)?.1.clone());
            if caller.send(&Message::AllArrived { parent }, now).is_ok() {
                self.unplaced.remove(&rank);
            }
        }
        Ok(())
    }
}
