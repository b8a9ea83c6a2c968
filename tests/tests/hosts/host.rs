//! A host: namespaces that have no name, and so vanish with the process that holds them.

use std::{
    fs,
    io::Read,
    process::{Child, Command, Stdio},
};

/// Keeps the namespaces until its input closes, which it does however the test ends. As the first
/// process of its own, it takes all the others with it.
const HOLDER: &str = "echo; cat; exit";

/// Has its own network, mounts, name and processes. Only the files are shared.
pub struct Host {
    holder: Child,
    entrance: Vec<String>,
}

impl Host {
    /// A host that has only loopback, and asks no name server.
    pub fn new(name: &str) -> Self {
        let mut holder = Command::new("unshare")
            .args([
                "--net",
                "--mount",
                "--uts",
                "--ipc",
                "--pid",
                "--fork",
                "--mount-proc",
                "sh",
                "-c",
                HOLDER,
            ])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("unshare runs");
        holder.stdout.take().unwrap().read_exact(&mut [0]).expect("making namespaces needs root");
        let pid = holder.id();
        let entrance =
            format!("nsenter --target {pid} --net --mount --uts --ipc --pid=/proc/{pid}/ns/pid_for_children");
        let host = Self { holder, entrance: entrance.split(' ').map(str::to_owned).collect() };
        host.run(&format!("hostname {name}; ip link set lo up"));
        host.replace("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files");
        host
    }

    /// The words that run a command on this host.
    pub fn entrance(&self) -> Vec<&str> {
        self.entrance.iter().map(String::as_str).collect()
    }

    /// Runs a shell script on this host, which must succeed, and gives what it printed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        run(&self.entrance(), script)
    }

    /// Shows `text` in place of a file, to this host only.
    pub fn replace(&self, path: &str, text: &str) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, format!("{text}\n")).unwrap();
        self.run(&format!("mount --bind {} {path}", file.path().display()));
    }

    /// Lays a cable from this host's new interface `own` to the new interface `theirs` of `other`.
    pub fn cable(&self, own: &str, other: &Self, theirs: &str) {
        // Only the network is entered, so that the other's process id means what it does here.
        let network = ["nsenter", "--net", "--target", &self.holder.id().to_string()];
        run(
            &network,
            &format!("ip link add {own} up type veth peer name {theirs} netns {}", other.holder.id()),
        );
        other.run(&format!("ip link set {theirs} up"));
    }

    /// Drops the packets that arrive and match this `nft` expression, and counts them.
    pub fn drop_input(&self, matching: &str) {
        self.run(&format!(
            "nft 'add table ip loss; add chain ip loss in {{ type filter hook input priority 0; }}'
             nft 'add rule ip loss in iif eth0 {matching} counter drop'"
        ));
    }

    /// Gives `interface` an address with a prefix length, which can be used at once.
    pub fn address(&self, interface: &str, address: &str) {
        let flag = if address.contains(':') { "nodad" } else { "" };
        self.run(&format!("ip address add {address} dev {interface} {flag}"));
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Waiting closes the holder's input.
        let _ = self.holder.wait();
    }
}

#[track_caller]
fn run(entrance: &[&str], script: &str) -> String {
    let output = Command::new(entrance[0]).args(&entrance[1..]).args(["sh", "-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
