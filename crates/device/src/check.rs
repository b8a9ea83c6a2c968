//! What a GPU's queue checks of each request, before it looks for the spans in its buffers.
//!
//! The host's queue finds the same faults as it borrows its slices, at no further cost.

use crate::{Area, DeviceError, ElementType, Operand, Operands, Result, Span, error::invalid};

pub fn copy(to: Span, from: Operand<'_>) -> Result<()> {
    if to.area == Area::Input {
        return Err(invalid("the input cannot be written"));
    }
    let len = match from {
        Operand::Local(span) if span != to && overlap(span, to) => {
            return Err(invalid(format!("{span:?} overlaps part of its destination, {to:?}")));
        }
        Operand::Local(span) => span.len,
        Operand::Remote(bytes) => bytes.len(),
    };
    if len != to.len {
        return Err(invalid(format!("{len} bytes do not match a destination of {} bytes", to.len)));
    }
    Ok(())
}

pub fn reduce(element: ElementType, to: Span, operands: Operands<'_>) -> Result<()> {
    whole_elements(element, to)?;
    match operands.iter().len() {
        count @ ..2 => Err(invalid(format!("a reduction needs two operands or more, not {count}"))),
        _ => operands.iter().try_for_each(|operand| copy(to, operand)),
    }
}

pub fn scale(element: ElementType, to: Span, from: Span) -> Result<()> {
    whole_elements(element, to)?;
    copy(to, Operand::Local(from))
}

/// The error for a span that the queue does not find.
pub fn outside(span: Span) -> DeviceError {
    invalid(format!("{span:?} is outside the call's buffers"))
}

fn whole_elements(element: ElementType, span: Span) -> Result<()> {
    if !span.len.is_multiple_of(element.size()) {
        return Err(invalid(format!("{} bytes are not whole elements of {element}", span.len)));
    }
    Ok(())
}

fn overlap(a: Span, b: Span) -> bool {
    a.area == b.area && a.offset < b.offset.saturating_add(b.len) && b.offset < a.offset.saturating_add(a.len)
}
