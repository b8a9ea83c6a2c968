//! Runs the `allfold` binary with a deadline.
#![allow(dead_code, reason = "each test file uses a part")]

use std::{
    env, fs,
    io::Read,
    process::{Child, Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

pub const ALLFOLD: &str = env!("CARGO_BIN_EXE_allfold");
const DEADLINE: Duration = Duration::from_secs(60);

/// `allfold` with the words of `arguments`, piped output, and none of the caller's job settings.
pub fn allfold(arguments: &str) -> Command {
    let mut command = Command::new(ALLFOLD);
    command.args(arguments.split_whitespace()).env_clear().env("PATH", env::var_os("PATH").unwrap());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `allfold run OPTIONS`, with a shell script as the program.
pub fn script(options: &str, script: &str) -> Command {
    let mut command = allfold(&format!("run {options} -- sh -c"));
    command.arg(script);
    command
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// `allfold ARGUMENTS`, after the shell words `prefix`.
pub fn launched_by(prefix: &str, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{prefix} \"$0\" {arguments}"), ALLFOLD]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The letter that Linux has for a process's state, if the process exists.
pub fn state(pid: i32) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

/// A started command, which is killed if the test ends first.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// Waits for the end, and gives whatever output the test has not taken.
    pub fn finish(mut self) -> Output {
        let (stdout, stderr) = (collect(self.0.stdout.take()), collect(self.0.stderr.take()));
        wait_until("allfold ends", || self.0.try_wait().unwrap().is_some());
        Output { status: self.0.wait().unwrap(), stdout: stdout(), stderr: stderr() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn output_of(command: &mut Command) -> Output {
    Running::start(command).finish()
}

/// Starts to read `stream`, and returns the way to get all of it.
pub fn collect(stream: Option<impl Read + Send + 'static>) -> impl FnOnce() -> Vec<u8> {
    let reader = thread::spawn(|| {
        let mut bytes = Vec::new();
        // A terminal reports its end as an error.
        let _ = stream.map(|mut stream| stream.read_to_end(&mut bytes));
        bytes
    });
    || {
        wait_until("the output ends", || reader.is_finished());
        reader.join().unwrap()
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// The standard output of a command that must have succeeded.
#[track_caller]
pub fn success(output: Output) -> String {
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fails(output: &Output, status: i32, words: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert!(stderr.contains(words), "{stderr}");
}
