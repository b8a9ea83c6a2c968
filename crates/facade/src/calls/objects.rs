//! Broadcasts and gathers of serde values, which travel as CBOR.

use allfold_device::Host;
use serde::{Serialize, de::DeserializeOwned};

use super::{DeviceCollective, Gathered};
use crate::{Error, Result};

/// These calls trust the other ranks: a rank allocates whatever they send, and runs `V`'s `Deserialize`
/// on it. Every rank, the sender too, gets what that makes of the bytes. A value that is no `V` is an
/// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) on the rank that finds it, and the group goes on.
impl DeviceCollective<'_, u8, Host> {
    /// Returns the root's `value` on every rank. The others' are ignored.
    ///
    /// ```
    /// use allfold::{Communicator, Host};
    ///
    /// let world = Communicator::from_env()?;
    /// let found = (world.rank() == 0).then(|| vec!["a.csv".to_owned(), "b.csv".to_owned()]);
    /// let files = world.on(&Host).broadcast_object(found.as_ref(), 0)?;
    /// assert_eq!(files, ["a.csv", "b.csv"]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn broadcast_object<V: Serialize + DeserializeOwned>(
        &self,
        value: Option<&V>,
        root: usize,
    ) -> Result<V> {
        let bytes = match value {
            _ if self.group.position() != root => Vec::new(),
            Some(value) => encode(value)?,
            None => return Err(Error::invalid("broadcast_object: the root needs a value")),
        };
        decode(&self.broadcast_new(&bytes, root)?.0, root)
    }

    /// Returns all ranks' values on the root, in rank order, and none on the others.
    pub fn gather_object<V: Serialize + DeserializeOwned>(&self, value: &V, root: usize) -> Result<Vec<V>> {
        let gathered = self.gather_v_new(&encode(value)?, root)?;
        if self.group.position() == root { decode_each(&gathered) } else { Ok(Vec::new()) }
    }

    /// Returns all ranks' values, in rank order.
    pub fn all_gather_object<V: Serialize + DeserializeOwned>(&self, value: &V) -> Result<Vec<V>> {
        decode_each(&self.all_gather_v_new(&encode(value)?)?)
    }
}

fn encode<V: Serialize>(value: &V) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match ciborium::into_writer(value, &mut bytes) {
        Ok(()) => Ok(bytes),
        Err(error) => {
            Err(Error::invalid(format!("cannot serialize a {}: {error}", std::any::type_name::<V>())))
        }
    }
}

fn decode<V: DeserializeOwned>(bytes: &[u8], sender: usize) -> Result<V> {
    ciborium::from_reader(bytes).map_err(|error| {
        let reason = match error {
            ciborium::de::Error::Semantic(_, reason) => reason,
            other => other.to_string(),
        };
        Error::invalid(format!("the value of rank {sender} is no {}: {reason}", std::any::type_name::<V>()))
    })
}

fn decode_each<V: DeserializeOwned>(gathered: &Gathered<Vec<u8>>) -> Result<Vec<V>> {
    let blocks = gathered.offsets.windows(2).map(|ends| &gathered.buffer[ends[0]..ends[1]]);
    blocks.zip(0..).map(|(bytes, sender)| decode(bytes, sender)).collect()
}
