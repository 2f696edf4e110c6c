//! Terminals, driven through tmux as a person would.

use crate::world::{World, eventually};

struct Screen(World);

impl Screen {
    fn open(options: &str) -> Self {
        let screen = Self(World::with_job(options));
        screen.tmux("new-session -d -x 80 -y 24 'PS1=host: bash --norc'");
        screen.shows("host:");
        screen
    }

    fn tmux(&self, arguments: &str) -> String {
        self.0.ok(&format!("tmux -S tmux.sock {arguments}"))
    }

    fn type_line(&self, line: &str) {
        self.0.write("keys", line);
        self.tmux("send-keys -l \"$(cat keys)\"");
        self.tmux("send-keys Enter");
    }

    #[track_caller]
    fn shows(&self, text: &str) {
        eventually(&format!("the screen shows {text:?}"), || {
            self.tmux("capture-pane -p").contains(text)
        });
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.0.sh("tmux -S tmux.sock kill-server");
    }
}

#[test]
fn a_shell_has_job_control_and_follows_the_windows_size() {
    let screen = Screen::open("");
    screen.type_line("napbox exec job; echo status=$?");
    screen.shows("sandbox@job");
    screen.type_line("sleep 900");
    eventually("it runs", || screen.0.processes().contains("sleep 900"));
    screen.tmux("send-keys C-z");
    screen.shows("Stopped");
    screen.type_line("fg");
    screen.shows("fg\nsleep 900");
    screen.tmux("send-keys C-c");
    eventually("it has gone", || {
        !screen.0.processes().contains("sleep 900")
    });
    screen.tmux("resize-window -x 100 -y 30");
    screen.type_line("until [ \"$(stty size)\" != '24 80' ]; do :; done; stty size; exit 4");
    screen.shows("30 100");
    screen.shows("status=4");
}

#[test]
fn a_full_screen_editor_works_and_the_terminal_is_restored_whatever_happens() {
    let screen = Screen::open("--install nano");
    screen.type_line("before=$(stty -g); napbox exec job -t nano note");
    screen.shows("Write Out");
    screen.type_line("héllo");
    screen.tmux("send-keys C-s C-x");
    eventually("it is saved", || {
        screen.0.sh("napbox exec job cat note").stdout == "héllo"
    });

    let endings = [
        "kill $(cat pid)".to_owned(),
        format!("docker rm -f {}", screen.0.container("job")),
    ];
    for (round, ending) in endings.iter().enumerate() {
        screen.shows("host:");
        screen.type_line(&format!("sh -c 'echo $$ >pid; exec napbox exec job -t \"echo up$((0+{round})); sleep 900\"'; [ $before = $(stty -g) ] && echo restored$((0+{round}))"));
        screen.shows(&format!("up{round}"));
        screen.0.ok(ending);
        screen.shows(&format!("restored{round}"));
    }
}

#[test]
fn a_detached_terminal_is_attached_and_left_again() {
    let screen = Screen::open("");
    let id = screen.0.ok("napbox exec job -d -t bash");
    screen.type_line(&format!("napbox attach job {id}; echo left=$?"));
    screen.shows("sandbox@job");
    screen.type_line("echo $((6 * 7))");
    screen.shows("42");
    screen.tmux("send-keys 'C-\\'");
    screen.shows("left=0");
    assert_eq!(screen.0.json("napbox ps job --json")[0]["state"], "running");
}

#[test]
fn rm_all_asks_first_and_ls_watch_stays_live() {
    let screen = Screen::open("");
    screen.type_line("napbox rm --all");
    screen.shows("Remove job, with their workspaces? [y/N]");
    screen.type_line("n");
    screen.shows("nothing was removed");
    screen.type_line("napbox ls --watch");
    screen.shows("running");
    screen.0.ok("napbox stop job");
    screen.shows("stopped");
}
