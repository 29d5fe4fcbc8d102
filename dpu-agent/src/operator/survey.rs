//! Runs surveys, in which an agent collects the state of a team from the team's other agents. The engine has the state
//! machine, and this module supplies its timers.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use outboard_driver::{Driver, Handle};
use outboard_engine::recorder::TeamView;
use outboard_engine::survey::Survey;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::RunOnDrop;

/// Queries travel down a tree. After this long without any answer, the agents below a silent one are queried directly.
const QUIET: Duration = Duration::from_millis(200);

/// Surveys all the teams concurrently, until every agent has answered or `wait` is over.
pub async fn run(driver: &Handle, teams: &[TeamView], wait: Duration) -> Vec<Survey> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let first = NEXT.fetch_add(teams.len() as u64, Ordering::Relaxed);
    let numbers = first..first + teams.len() as u64;
    let mut surveys: Vec<Survey> =
        teams.iter().map(|view| Survey::new(view.layout.clone(), view.report.clone())).collect();
    let (sender, mut answers) = mpsc::unbounded_channel();
    for (index, number) in numbers.clone().enumerate() {
        let sender = sender.clone();
        let listener = Box::new(move |node, report| drop(sender.send((index, node, report))));
        driver.call(move |driver| driver.listen(number, Some(listener)));
    }
    let forget = move |driver: &mut Driver| numbers.for_each(|number| driver.listen(number, None));
    let _finally = RunOnDrop(driver.clone(), Some(forget));

    let deadline = Instant::now() + wait;
    while Instant::now() < deadline && !surveys.iter().all(Survey::is_complete) {
        for (number, (view, survey)) in (first..).zip(teams.iter().zip(&mut surveys)) {
            let (team, here, questions) = (view.layout.spec().id, view.report.node, survey.questions());
            driver.call(move |driver| driver.send_survey(team, here, number, questions));
        }
        while let Ok(Some((index, node, report))) =
            timeout_at(deadline.min(Instant::now() + QUIET), answers.recv()).await
        {
            surveys[index].take(node, report);
            if surveys.iter().all(Survey::is_complete) {
                break;
            }
        }
    }
    surveys
}
