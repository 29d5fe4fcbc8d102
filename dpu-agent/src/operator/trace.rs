//! Captures a trace, one at a time.

use std::time::Duration;

use outboard_driver::Driver;
use outboard_engine::recorder::{self, Activity, Trace};
use outboard_proto::control::{MAX_TRACE_MS, MAX_TRACE_OPERATIONS, Stretch, TraceReply, TraceRequest};
use tokio::sync::Mutex;
use tonic::Status;

use super::{RunOnDrop, describe};
use crate::service::Service;

pub async fn trace(service: &Service, request: TraceRequest) -> Result<TraceReply, Status> {
    static CAPTURE: Mutex<()> = Mutex::const_new(());
    let TraceRequest { duration_ms, max_operations } = request;
    if duration_ms > MAX_TRACE_MS || max_operations > MAX_TRACE_OPERATIONS {
        let limits = format!("a trace has at most {MAX_TRACE_MS} ms and {MAX_TRACE_OPERATIONS} operations");
        return Err(Status::invalid_argument(limits));
    }
    let mut captured = Trace::default();
    if duration_ms == 0 {
        captured.operations = service.call_driver(|driver| driver.engine().records()).await?;
    } else {
        let busy =
            |_| Status::failed_precondition("another trace is being captured; try again when it has ended");
        let _only = CAPTURE.try_lock().map_err(busy)?;
        let room = Trace::with_room(max_operations as usize);
        let _finally =
            RunOnDrop(service.driver().clone(), Some(|driver: &mut Driver| drop(driver.set_trace(None))));
        service.call_driver(|driver| driver.set_trace(Some(room))).await?;
        tokio::time::sleep(Duration::from_millis(duration_ms.into())).await;
        captured = service.call_driver(|driver| driver.set_trace(None)).await?.unwrap_or_default();
    }
    let look = |driver: &mut Driver| (driver.epoch(), driver.engine().views(0), driver.engine().ended());
    let (epoch, live, ended) = service.call_driver(look).await?;
    let jobs = live.into_iter().chain(ended).map(|view| (view.layout.spec().id.to_string(), view.label.job));
    Ok(TraceReply {
        operations: captured.operations.iter().map(|record| describe::operation(record, epoch)).collect(),
        stretches: captured.spans.iter().map(|captured| stretch(captured, epoch)).collect(),
        jobs: jobs.collect(),
        truncated: captured.is_full,
    })
}

fn stretch(captured: &recorder::TraceSpan, epoch: u64) -> Stretch {
    let activity = match captured.activity {
        Activity::Fetch => "fetch",
        Activity::Reduce => "reduce",
        Activity::Send => "send",
        Activity::Receive => "receive",
        Activity::Store => "store",
    };
    Stretch {
        team: captured.team.to_string(),
        number: captured.number,
        activity: activity.into(),
        start_unix_ns: epoch + captured.from,
        duration_ns: captured.until - captured.from,
        bytes: captured.bytes,
    }
}
