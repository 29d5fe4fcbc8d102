//! The terminal, taken over for `top` and given back.

use std::io::{self, IsTerminal, Read};
use std::thread;

use console::{Term, truncate_str};
use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcsetattr};
use tokio::sync::oneshot;

use super::print;

/// The escape codes that switch to the alternate screen and hide the cursor, and that undo both.
const ENTER: &str = "\x1b[?1049h\x1b[?25l";
const LEAVE: &str = "\x1b[?25h\x1b[?1049l";

pub struct Screen {
    /// The keyboard's settings as they were.
    keyboard: Option<Termios>,
}

impl Screen {
    /// Takes over the terminal. Also returns a future that completes when `q` is pressed.
    pub fn open() -> io::Result<(Self, impl Future<Output = ()>)> {
        let screen =
            Self { keyboard: io::stdin().is_terminal().then(|| tcgetattr(io::stdin())).transpose()? };
        let (pressed, quit) = oneshot::channel();
        if let Some(mut keyboard) = screen.keyboard.clone() {
            keyboard.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            keyboard.special_codes[SpecialCodeIndex::VMIN] = 1;
            tcsetattr(io::stdin(), OptionalActions::Now, &keyboard)?;
            thread::spawn(|| {
                io::stdin().lock().bytes().map_while(Result::ok).find(|key| key.eq_ignore_ascii_case(&b'q'));
                pressed.send(())
            });
        }
        print(ENTER)?;
        let quit = async {
            if quit.await.is_err() {
                std::future::pending().await
            }
        };
        Ok((screen, quit))
    }

    pub fn rows(&self) -> usize {
        Term::stdout().size().0.into()
    }

    /// Replaces what is shown.
    pub fn draw(&self, lines: &[String]) -> io::Result<bool> {
        // The last column stays empty, because clearing to the end of a line would erase a character there.
        let columns = usize::from(Term::stdout().size().1).saturating_sub(1).max(1);
        let lines: Vec<_> =
            lines.iter().take(self.rows()).map(|line| truncate_str(line, columns, "…")).collect();
        print(&format!("\x1b[H{}\x1b[J", lines.join("\x1b[K\n")))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        print(LEAVE).ok();
        if let Some(keyboard) = &self.keyboard {
            tcsetattr(io::stdin(), OptionalActions::Now, keyboard).ok();
        }
    }
}
