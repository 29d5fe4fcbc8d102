//! Gives surveys their clock.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use outboard_driver::{Driver, Handle};
use outboard_engine::recorder::TeamView;
use outboard_engine::survey::Survey;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::Finally;

/// After this long without any answer, the vertices behind those that are missing are asked directly.
const QUIET: Duration = Duration::from_millis(200);

/// Surveys the teams all at once, until every vertex has answered or `wait` is over.
pub async fn run(driver: &Handle, teams: &[TeamView], wait: Duration) -> Vec<Survey> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let first = NEXT.fetch_add(teams.len() as u64, Ordering::Relaxed);
    let numbers = first..first + teams.len() as u64;
    let mut surveys: Vec<Survey> =
        teams.iter().map(|view| Survey::new(view.layout.clone(), view.report.clone())).collect();
    let (sender, mut answers) = mpsc::unbounded_channel();
    for (index, number) in numbers.clone().enumerate() {
        let sender = sender.clone();
        let listener = Box::new(move |vertex, report| drop(sender.send((index, vertex, report))));
        driver.call(move |driver| driver.listen(number, Some(listener)));
    }
    let forget = move |driver: &mut Driver| numbers.for_each(|number| driver.listen(number, None));
    let _finally = Finally(driver.clone(), Some(forget));

    let deadline = Instant::now() + wait;
    while Instant::now() < deadline && !surveys.iter().all(Survey::is_complete) {
        for (number, (view, survey)) in (first..).zip(teams.iter().zip(&mut surveys)) {
            let (team, here, questions) = (view.layout.spec().id, view.report.vertex, survey.questions());
            driver.call(move |driver| driver.send_survey(team, here, number, questions));
        }
        while let Ok(Some((index, vertex, report))) =
            timeout_at(deadline.min(Instant::now() + QUIET), answers.recv()).await
        {
            surveys[index].take(vertex, report);
            if surveys.iter().all(Survey::is_complete) {
                break;
            }
        }
    }
    surveys
}
