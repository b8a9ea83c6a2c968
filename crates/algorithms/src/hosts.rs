//! Which members share a host.

/// The members of each host, in order of position.
pub(crate) struct Hosts<'a> {
    host_of: &'a [usize],
    members: Vec<Vec<usize>>,
}

/// The number of hosts, given each member's dense host number.
pub(crate) fn host_count(host_of: &[usize]) -> usize {
    host_of.iter().max().map_or(0, |last| last + 1)
}

impl<'a> Hosts<'a> {
    pub fn new(host_of: &'a [usize]) -> Self {
        let mut members = vec![Vec::new(); host_count(host_of)];
        for (position, &host) in host_of.iter().enumerate() {
            members[host].push(position);
        }
        Self { host_of, members }
    }

    /// The members of the host that `position` is on.
    pub fn around(&self, position: usize) -> &[usize] {
        &self.members[self.host_of[position]]
    }

    /// How many members of its host come before `position`.
    pub fn local_index(&self, position: usize) -> usize {
        self.around(position).partition_point(|&member| member < position)
    }

    pub fn iter(&self) -> impl Iterator<Item = &[usize]> {
        self.members.iter().map(Vec::as_slice)
    }

    /// The number of members on the fullest host.
    pub fn largest(&self) -> usize {
        self.iter().map(<[usize]>::len).max().unwrap_or(0)
    }

    /// All members, host by host: a ring in this order leaves each host once.
    pub fn in_order(&self) -> Vec<usize> {
        self.members.concat()
    }
}
