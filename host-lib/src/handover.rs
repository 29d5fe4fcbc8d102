//! Follows an agent's handover to its successor.
//!
//! The session keeps a copy of each descriptor that it posts. Once it has found the agent's notice, it only adds to those
//! copies. Each call then tries to attach to the successor, and the one that succeeds posts again, in their first order, all
//! the descriptors that have not completed. The link keeps every name of memory valid, so they need no change.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use outboard_driver::Token;
use outboard_proto::{Descriptor, Fault, HandoverNotice, INLINE_BYTES};
use outboard_transport::link::HostEnd;
use outboard_transport::thread;
use rustix::event::{PollFd, PollFlags, poll};
use zerocopy::FromBytes;

use crate::control::Control;
use crate::session::Session;
use crate::{Error, Result, lock};

/// The least time between two attempts to attach.
pub(crate) const RETRY_PERIOD: Duration = Duration::from_millis(20);
/// A successor that has started just in time needs a moment before it listens.
const STARTING_TIME: Duration = Duration::from_secs(2);
/// How often a watcher looks for a notice if its link has no socket to sleep on.
const WATCHING_PERIOD: Duration = Duration::from_secs(1);

/// The part of a session that knows how to reach its agent again.
pub(crate) struct Follower {
    control: Control,
    token: Token,
    link_name: String,
    link: Arc<dyn HostEnd>,
    /// What the ranks get if the successor does not come.
    fault: Fault,
    /// Set from when the notice has been read until the descriptors have been posted again, or for good.
    has_no_agent: AtomicBool,
    /// The last time at which a handover is known to have held this session's requests up.
    last_pause: Mutex<Option<Instant>>,
}

/// What the follower changes, which is under the lock that orders the session's posts.
#[derive(Default)]
pub(crate) struct Journal {
    /// By slot, the last descriptor that was posted there, with its position among all posts.
    posts: Vec<Option<(u64, Descriptor)>>,
    post_count: u64,
    stage: Stage,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Attached,
    Waiting {
        next_attempt: Instant,
        until: Instant,
    },
    Failed,
}

impl Journal {
    #[inline]
    pub fn record(&mut self, descriptor: &Descriptor) {
        let slot = usize::from(descriptor.head.slot);
        if slot >= self.posts.len() {
            self.posts.resize(slot + 1, None);
        }
        self.posts[slot] = Some((self.post_count, *descriptor));
        self.post_count += 1;
    }
}

impl Follower {
    pub fn new(
        control: Control,
        token: Token,
        link_name: String,
        link: Arc<dyn HostEnd>,
        agent: &str,
    ) -> Self {
        let agent = agent[..agent.floor_char_boundary(64)].try_into().expect("it was cut to fit");
        let fault = Fault::HandoverFailed { agent };
        Self {
            control,
            token,
            link_name,
            link,
            fault,
            has_no_agent: false.into(),
            last_pause: Mutex::new(None),
        }
    }

    /// Whether the agent has left, and no successor has the session yet.
    #[inline]
    pub fn is_handed_over(&self) -> bool {
        // The flag is set before the notice is cleared, so it must be read second.
        self.link.is_complete(HandoverNotice::SLOT, HandoverNotice::GENERATION)
            || self.has_no_agent.load(SeqCst)
    }

    /// Tries to attach to the successor if that is due. Returns whether the link has an agent. It is an error if the
    /// successor has not come in time, or has refused.
    #[cold]
    pub fn follow(&self, journal: &mut Journal) -> Result<bool> {
        let now = Instant::now();
        let until = match journal.stage {
            Stage::Attached => {
                let Some(notice) = self.notice() else { return Ok(true) };
                self.has_no_agent.store(true, SeqCst);
                now + Duration::from_millis(notice.timeout_ms.into()) + STARTING_TIME
            }
            Stage::Waiting { next_attempt, .. } if now < next_attempt => return Ok(false),
            Stage::Waiting { until, .. } => until,
            Stage::Failed => return Err(self.fault.clone().into()),
        };
        let is_open =
            |(_, post): &&(u64, Descriptor)| !self.link.is_complete(post.head.slot, post.head.generation);
        let mut held: Vec<_> = journal.posts.iter().flatten().filter(is_open).collect();
        held.sort_unstable_by_key(|(position, _)| position);
        let attached = self.control.attach_again(&self.token, &self.link_name, &self.link, held.len() as u32);
        *lock(&self.last_pause) = Some(Instant::now());
        match attached {
            Ok(()) => {
                // If this link ends too, a check reports that, or another notice has all of them posted again.
                let _ = held.iter().try_for_each(|(_, descriptor)| self.link.post(descriptor));
                journal.stage = Stage::Attached;
                self.has_no_agent.store(false, SeqCst);
                Ok(true)
            }
            Err(Error::NoAgent { .. } | Error::System { .. }) if now < until => {
                journal.stage = Stage::Waiting { next_attempt: Instant::now() + RETRY_PERIOD, until };
                Ok(false)
            }
            Err(error) => {
                if !matches!(error, Error::NoAgent { .. }) {
                    crate::warn(format_args!("cannot follow a handover: {error}"));
                }
                journal.stage = Stage::Failed;
                Err(self.fault.clone().into())
            }
        }
    }

    fn notice(&self) -> Option<HandoverNotice> {
        let mut body = [0; INLINE_BYTES];
        let (_, body) = self.link.completion(HandoverNotice::SLOT, HandoverNotice::GENERATION, &mut body)?;
        Some(
            HandoverNotice::read_from_prefix(body)
                .map_or(HandoverNotice { timeout_ms: 0 }, |(notice, _)| notice),
        )
    }

    /// The last time at which this session is known to have been held up by a handover.
    pub fn last_pause(&self) -> Option<Instant> {
        *lock(&self.last_pause)
    }

    /// Asks the agent whether the handover of another agent has paused a team here, which a rank cannot see for itself.
    pub fn ask_for_pauses(&self) {
        let paused_at = self.control.paused_ago().and_then(|ago| Instant::now().checked_sub(ago));
        let mut last_pause = lock(&self.last_pause);
        *last_pause = paused_at.max(*last_pause);
    }
}

/// A thread that sleeps until the agent exits, and then follows its handover in place of the program's next call.
pub(crate) struct Watcher {
    session: Weak<Session>,
    started: Once,
}

impl Watcher {
    pub fn new(session: Weak<Session>) -> Self {
        Self { session, started: Once::new() }
    }

    /// Starts the thread, unless that has been done. It ends with the session.
    #[inline]
    pub fn start(&self) {
        self.started.call_once(|| {
            let session = self.session.clone();
            let watch = move || while Self::follow_and_sleep(&session).is_some() {};
            if let Err(error) = thread::without_signals(|| thread::builder("outboard-follow").spawn(watch)) {
                crate::warn(format_args!("a handover will wait for this rank's next call: {error}"));
            }
        });
    }

    /// Returns `None` if the session or its agent is gone for good.
    fn follow_and_sleep(session: &Weak<Session>) -> Option<()> {
        let session = session.upgrade()?;
        // The socket is taken first. If the agent is replaced after that, this socket has hung up.
        let socket = session.link.agent_socket();
        session.check().ok()?;
        let is_handed_over = session.is_handed_over();
        // Dropping the session hangs up the socket too.
        drop(session);
        match socket {
            _ if is_handed_over => std::thread::sleep(RETRY_PERIOD),
            Some(socket) => _ = poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], None),
            None => std::thread::sleep(WATCHING_PERIOD),
        }
        Some(())
    }
}
