//! What the agent tells a service manager. Without one, nothing is sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use outboard_driver::Handle;
use sd_notify::NotifyState;

/// How many times the watchdog is fed in each of its periods.
const FEEDS: u32 = 4;

#[derive(Clone, Default)]
pub struct Notifier {
    is_stopping: Arc<AtomicBool>,
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify the service manager");
    }
}

impl Notifier {
    /// Says that ranks can connect, and feeds the watchdog for as long as the runtime lasts.
    pub fn ready(driver: &Handle, addresses: &str) -> Self {
        let notifier = Self::default();
        notify(&[NotifyState::Ready, NotifyState::Status(&format!("listening on {addresses}"))]);
        if let Some(period) = sd_notify::watchdog_enabled() {
            let notifier = notifier.clone();
            tokio::spawn(while_alive(driver.clone(), period / FEEDS, move || notifier.feed(period)));
        }
        notifier
    }

    /// Says that the agent is on its way out. From now on each feed also postpones the stop's timeout, so that the
    /// config alone decides how long a healthy agent drains.
    pub fn stopping(&self, status: &str) {
        self.is_stopping.store(true, Relaxed);
        notify(&[NotifyState::Stopping, NotifyState::Status(status)]);
    }

    fn feed(&self, period: Duration) {
        let longer = NotifyState::ExtendTimeoutUsec(period.as_micros().try_into().unwrap_or(u32::MAX));
        let states = [NotifyState::Watchdog, longer];
        notify(&states[..1 + usize::from(self.is_stopping.load(Relaxed))]);
    }
}

/// Calls `feed` after each answer from the progress thread, so feeding stops if that thread or this one hangs.
async fn while_alive(driver: Handle, pause: Duration, feed: impl Fn()) {
    loop {
        let (answer, answered) = tokio::sync::oneshot::channel();
        driver.call(move |_| _ = answer.send(()));
        if answered.await.is_err() {
            return;
        }
        feed();
        tokio::time::sleep(pause).await;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use outboard_driver::{Config, Driver};

    use super::*;

    #[tokio::test]
    async fn the_watchdog_is_fed_only_while_the_driver_runs() {
        let mut driver = Driver::new(&Config::default()).unwrap();
        let feeds = Cell::new(0);
        let feeding =
            while_alive(driver.handle().clone(), Duration::from_millis(1), || feeds.set(feeds.get() + 1));
        let turning = async {
            for turns in 0..3 {
                while feeds.get() < turns {
                    driver.run_commands();
                    tokio::task::yield_now().await;
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
                assert_eq!(feeds.get(), turns);
            }
        };
        tokio::select! {
            () = feeding => panic!("it gave up"),
            () = turning => {}
        }
    }
}
