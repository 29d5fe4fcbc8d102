//! The daemon that runs collectives for the ranks of its host.
//!
//! This library is not an interface. It exists so that the `outboard` command can start agents without a second
//! program, and it may change in any release.
//!
//! The main thread serves the control API. The driver has threads of its own, and is reached by its handle.

mod access;
pub mod card;
mod config;
mod connections;
mod flags;
mod handover;
mod listen;
mod logs;
mod monitor;
mod operator;
mod reload;
mod service;
mod systemd;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{self, ExitCode};
use std::time::Duration;
use std::{panic, thread};

use anyhow::{Context, Result};
use clap::Parser;
use outboard_driver::Driver;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use self::access::AgentCredentials;
use self::config::AgentConfig;
pub use self::flags::{Flags, VERSION};
use self::handover::HandoverFile;
use self::listen::Listeners;
use self::logs::LogFilter;
use self::monitor::{Monitor, STUCK_AFTER};
use self::reload::Reloader;
use self::service::Service;

/// Runs the agent with a command line, the program's name first.
pub fn main(args: impl IntoIterator<Item = OsString>) -> ExitCode {
    match run(&Flags::parse_from(args)) {
        Ok(()) => {
            logs::flush();
            ExitCode::SUCCESS
        }
        Err(error) => {
            logs::write_fatal(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(flags: &Flags) -> Result<()> {
    let config = flags.load_config()?;
    let credentials = config.load_credentials()?.map(AgentCredentials::new);
    if let Some(file) = &flags.check_config {
        let refusal =
            || format!("{} is well-formed, but the agent cannot start with it here", file.display());
        config.check_machine().with_context(refusal)?;
        return Ok(writeln!(io::stdout(), "{} is valid", file.display())?);
    }
    let log_filter = logs::start(&config);
    abort_on_panic();
    // Each client and each peer takes a file, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, rustix::process::Rlimit { current: files.maximum, ..files }).ok();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(
        flags,
        &config,
        credentials,
        log_filter,
    ))
}

/// Makes a panic on any thread end the process. If only the progress thread died, the ranks would hang, whereas they
/// notice an agent's exit at once.
fn abort_on_panic() {
    panic::set_hook(Box::new(|info| {
        let (thread, trace) = (thread::current(), Backtrace::capture());
        let trace =
            if trace.status() == BacktraceStatus::Captured { trace.to_string() } else { String::new() };
        logs::write_fatal(&format!("thread {} {info}\n{trace}", thread.name().unwrap_or("without a name")));
        process::abort();
    }));
}

async fn serve(
    flags: &Flags,
    config: &AgentConfig,
    credentials: Option<AgentCredentials>,
    log_filter: LogFilter,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (hang_up, mut restart) = (signal(SignalKind::hangup())?, signal(SignalKind::user_defined2())?);
    let (mut driver, handover_file, limits) =
        (config.driver(), &config.handover_file, config.handover_limits());
    config.check_handover_folder()?;
    let predecessor = handover_file.as_deref().and_then(|file| HandoverFile::read(file, &mut driver));
    let key = credentials.as_ref().map(AgentCredentials::fabric_key);
    driver.fabrics.iter_mut().for_each(|fabric| fabric.key = key.clone());
    let mut driver = Driver::new(&driver)?;
    let handle = driver.handle().clone();
    let listeners = Listeners::bind(&config.listen, &config.doca).await?;
    let addresses = listeners.addresses().join(" ");
    let service = Service::new(handle.clone(), config, credentials);
    let metrics = Monitor::start(config, &service).await?;
    handover_file.as_deref().map(handover::remove).transpose()?;
    predecessor.into_iter().for_each(|state| driver.take_over(state, config.reattach_timeout));
    let progress = driver.spawn().context("cannot start the progress thread")?;
    for fabric in handle.fabrics() {
        tracing::info!(fabric = fabric.name, kind = fabric.kind, address = %fabric.address, "fabric open");
    }
    tracing::info!(name = config.name, addresses, links = handle.links().join(" "), "ready");
    let notifier = systemd::Notifier::ready(&handle, &addresses);
    if flags.ready {
        let metrics = metrics.map(|address| format!("\nmetrics {address}")).unwrap_or_default();
        writeln!(io::stdout(), "ready {addresses}{metrics}")?;
    }
    // This ends with the file to hand over to, if the teams have been paused for that.
    let wound_down = async {
        let (hands_over, is_restart) = tokio::select! {
            _ = terminate.recv() => (None, false),
            _ = restart.recv() => (handover_file.as_deref(), true),
        };
        if is_restart && hands_over.is_none() {
            tracing::warn!("there is no `handover_file` in the config, so the agent drains instead");
        }
        notifier.stopping(if hands_over.is_some() { "handing over" } else { "draining" });
        tokio::select! {
            () = handover::pause_teams(&service, limits), if hands_over.is_some() => hands_over,
            () = operator::drain(&service, config.drain_timeout), if hands_over.is_none() => None,
            _ = terminate.recv() => None,
        }
    };
    let hands_over = tokio::select! {
        () = listeners.serve(service.clone()) => None,
        () = Reloader { flags, started_with: config, service: &service, log_filter }.run(hang_up) => None,
        file = wound_down => file,
        error = card::device_failure() => return Err(error),
        _ = interrupt.recv() => None,
        () = end_of_input(), if flags.exit_with_stdin => None,
    };
    tracing::info!("stopping");
    // The listeners' tasks have been cancelled, and close their sockets when they next run.
    tokio::task::yield_now().await;
    let handover = match hands_over {
        Some(path) => Some((path, HandoverFile::take_from(&service, limits).await?)),
        None => None,
    };
    handle.call(Driver::stop);
    let stopped = async {
        while !progress.is_finished() {
            sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(STUCK_AFTER, stopped).await.context("the progress thread is stuck")?;
    handover.map_or(Ok(()), |(path, file)| file.write(path))
}

async fn end_of_input() {
    let (ended, wait) = tokio::sync::oneshot::channel();
    thread::spawn(|| ended.send(io::copy(&mut io::stdin(), &mut io::sink())));
    wait.await.ok();
}
