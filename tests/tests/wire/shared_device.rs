//! A device that peers can read directly, as CUDA's can be. It moves no bytes: only its frames matter.

use std::sync::Arc;

use allfold::{
    RankDevice, Route,
    device::{Area, Bindings, Operand, Operands, Queue, Result, Span},
};
use allfold_device::{Export, Import, Sharing};

const POOL: Span = Span { area: Area::Output(1), offset: 0, len: 1 << 20 };
const HANDLE: &[u8] = b"pool";

pub struct Shared;

impl RankDevice<u8> for Shared {
    type Buffer = [u8];
    type Owned = Vec<u8>;
    type Kernel = ();
    type Queue<'a> = Self;

    fn len(&self, buffer: &[u8]) -> usize {
        buffer.len()
    }

    fn allocate(&self, len: usize) -> Result<Vec<u8>> {
        Ok(vec![0; len])
    }

    fn begin<'a>(&'a self, _: Bindings<'a, [u8], ()>) -> Result<Self> {
        Ok(Self)
    }
}

impl Queue for Shared {
    fn copy(&mut self, _: Span, _: Operand<'_>) -> Result<()> {
        Ok(())
    }

    fn reduce(&mut self, _: Span, _: Operands<'_>, _: Option<f64>) -> Result<()> {
        Ok(())
    }

    fn scale(&mut self, _: Span, _: Span, _: Option<f64>) -> Result<()> {
        Ok(())
    }

    fn is_staged(&self) -> bool {
        true
    }

    fn is_exact(&self) -> bool {
        false
    }

    fn sharing(&mut self) -> Option<&mut dyn Sharing> {
        Some(self)
    }
}

impl Sharing for Shared {
    fn grow_scratch(&mut self, _: usize) -> Result<()> {
        Ok(())
    }

    fn has_pools(&self) -> bool {
        true
    }

    fn export(&mut self, _: bool) -> Result<Option<Export>> {
        Ok(Some(Export { route: Route::DeviceToDevice, handle: HANDLE.into(), pool: Some(POOL) }))
    }

    fn import(&mut self, handle: &[u8]) -> Option<Import> {
        (handle == HANDLE).then(|| Import::Pool(POOL, Arc::new(())))
    }
}
