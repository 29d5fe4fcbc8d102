//! Joins a team at the agent. That normally goes through the host link, with no thread and no connection to the agent's
//! control service.

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use outboard_driver::CONNECTION_CHECK_TIMEOUT;
use outboard_proto::{CompletionStatus, Descriptor, Head, INLINE_BYTES, MAX_JOIN_BYTES, Opcode, TeamSpec};
use zerocopy::FromBytes;

use crate::context::ContextState;
use crate::control::{CALL_TIMEOUT, Control};
use crate::handover::RETRY_PERIOD;
use crate::request_state::CHECK_PERIOD;
use crate::session::{DetachedRequest, RequestSlot, Session};
use crate::{Error, Result, lock};

/// Returns the handle of the team. Returns `None` if the join has to go to the control service, because the agent is of
/// the first release, the description is long, the request slots are busy, or the agent has refused.
pub(crate) fn join_through_link(
    context: &ContextState,
    session: &Session,
    spec: &TeamSpec,
    rank: u32,
) -> Result<Option<u32>> {
    let description = spec.encode();
    if !context.driver_knows(Opcode::Probe)
        || description.len() > MAX_JOIN_BYTES
        || session.require_free_slot().is_err()
    {
        return Ok(None);
    }
    let post = |opcode: Opcode, team: u32, body: &[u8]| {
        let head = Head { opcode: opcode as u8, team, ..Head::default() };
        session.post_under_lock(&mut Descriptor::new(head, body), &AtomicBool::new(false))
    };
    let mut parts = description.chunks(INLINE_BYTES);
    let last = parts.next_back().expect("a description is not empty");
    let join = {
        let _only_join = lock(&session.joining);
        parts.try_for_each(|part| post(Opcode::JoinPart, rank, part).map(|part| detach(session, part)))?;
        post(Opcode::Join, rank, last)?
    };
    if !wait(context, session, join, CALL_TIMEOUT).inspect_err(|_| detach(session, join))? {
        detach(session, join);
        let cause = format!("it did not answer in {CALL_TIMEOUT:?}");
        return Err(Error::AgentLost { agent: session.agent.clone(), cause });
    }
    let mut body = [0; INLINE_BYTES];
    let handle = match session.link.completion(join.slot, join.generation, &mut body) {
        Some((CompletionStatus::Done, body)) => u32::read_from_bytes(body).ok(),
        _ => None,
    };
    session.retire(join);
    if let Some(handle) = handle.filter(|_| spec.nodes.len() > 1) {
        let probe = post(Opcode::Probe, handle, &[])?;
        let waited = wait(context, session, probe, CONNECTION_CHECK_TIMEOUT);
        detach(session, probe);
        waited?;
    }
    Ok(handle)
}

/// Returns the handle of the team. An agent that is handing over takes no joins, so its successor is asked then.
pub(crate) fn join_through_control(
    control: &Control,
    session: &Session,
    spec: &TeamSpec,
    rank: u32,
) -> Result<u32> {
    let started = Instant::now();
    loop {
        let is_in_time = session.waited_since(started) < CALL_TIMEOUT;
        match control.join(&session.token, spec, rank) {
            Err(Error::NoAgent { .. }) if is_in_time && session.check().is_ok() => {
                std::thread::sleep(RETRY_PERIOD)
            }
            result => return result,
        }
    }
}

fn detach(session: &Session, request_id: RequestSlot) {
    session.detach(DetachedRequest { request_id, pinned: Default::default(), owned: None, deadline: None });
}

/// Returns whether the request has completed within `timeout`.
fn wait(
    context: &ContextState,
    session: &Session,
    request_id: RequestSlot,
    timeout: Duration,
) -> Result<bool> {
    let (posted, is_complete) = (Instant::now(), || session.is_complete(request_id));
    loop {
        context.wait(session, &is_complete, CHECK_PERIOD, posted.elapsed());
        if is_complete() {
            return Ok(true);
        }
        session.check()?;
        if session.waited_since(posted) > timeout {
            return Ok(is_complete());
        }
    }
}
