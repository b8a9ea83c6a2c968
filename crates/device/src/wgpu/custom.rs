//! A user's own reduction, in WGSL.

use std::{fmt, marker::PhantomData, sync::Arc};

use wgpu::{
    Features,
    naga::{self, ArraySize, Handle, Module, Scalar, ScalarKind, TypeInner},
};

use super::{
    context::{CALL_SLOTS, Context},
    device::Wgpu,
    shader::Shader,
    source::{ShaderSource, Variant, format_of},
};
use crate::{
    DType, Element, ElementType, Result,
    error::{invalid, unsupported},
};

/// A user's own reduction on one [`Wgpu`] device.
pub struct WgpuKernel<T> {
    device: wgpu::Device,
    element: ElementType,
    shader: Arc<Shader>,
    typed: PhantomData<fn(T) -> T>,
}

impl<T: Element> WgpuKernel<T> {
    /// Compiles `source`, which defines `fn combine(a: E, b: E) -> E` and anything that it needs.
    ///
    /// | `T` | `E` |
    /// |---|---|
    /// | `i8`, `i16`, `i32` | `i32` |
    /// | `u8`, `u16`, `u32` | `u32` |
    /// | `f16`, `bf16`, `f32` | `f32` |
    /// | `i64`, `u64`, `f64`, `bool` | The same |
    /// | Your own struct | A struct of the same layout, with fields of 32 or 64 bits |
    ///
    /// Each result is wrapped or rounded to `T`. An error holds the compiler's text.
    pub fn new(gpu: &Wgpu, source: &str) -> Result<Self> {
        let (source, features) = join(T::TYPE, source)?;
        gpu.context.require(features, format_args!("{} with a kernel", T::TYPE))?;
        let shader = Arc::new(Shader::new(source));
        shader
            .pipeline(gpu.device(), Variant::Words { slots: CALL_SLOTS })
            .map_err(|error| invalid(format!("the kernel does not compile: {error}")))?;
        Ok(Self { device: gpu.device().clone(), element: T::TYPE, shader, typed: PhantomData })
    }
}

impl<T> WgpuKernel<T> {
    pub(super) fn shader(&self, context: &Context, element: ElementType) -> Result<Arc<Shader>> {
        if self.device != context.device {
            return Err(invalid("the kernel was compiled for another wgpu device"));
        }
        if self.element != element {
            return Err(invalid(format!("the kernel reduces {}, not {element}", self.element)));
        }
        Ok(self.shader.clone())
    }
}

impl<T> fmt::Debug for WgpuKernel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WgpuKernel<{}>", self.element)
    }
}

/// Joins a user's `source` to the fragments for `element`, and tells which features that needs.
pub(super) fn join(element: ElementType, source: &str) -> Result<(ShaderSource, Features)> {
    // On the first line, so that the compiler's line numbers stay right.
    let directive = if element == DType::F64.into() { "enable wgpu_f64; " } else { "" };
    let source = format!("{directive}{source}");
    let module = naga::front::wgsl::parse_str(&source).map_err(|error| {
        invalid(format!("the kernel does not compile: {}", error.emit_to_string(&source)))
    })?;
    let argument = argument_type(&module)?;
    let (format, (glue, features)) = match element {
        ElementType::Builtin(dtype) => {
            (format_of(dtype), builtin_glue(&module.types[argument].inner, dtype)?)
        }
        ElementType::Plain(bytes) => ("", struct_glue(&module, argument, bytes)?),
    };
    let finish = "fn finish(value: Value) -> Value { return value; }";
    Ok((ShaderSource::new(element.size(), &[format, finish], format!("{source}\n{glue}")), features))
}

/// The `E` of `fn combine(a: E, b: E) -> E`.
fn argument_type(module: &Module) -> Result<Handle<naga::Type>> {
    let combine = module.functions.iter().find(|(_, function)| function.name.as_deref() == Some("combine"));
    let signature =
        combine.and_then(|(_, function)| Some((&function.arguments[..], function.result.as_ref()?.ty)));
    let inner = |ty| &module.types[ty].inner;
    match signature {
        Some(([a, b], result)) if inner(a.ty) == inner(result) && inner(b.ty) == inner(result) => Ok(result),
        _ => Err(invalid("the kernel must define `fn combine(a: E, b: E) -> E`, with one type E")),
    }
}

/// WGSL's name for a number of 32 or 64 bits, and the features that converting it from bits needs.
fn number_type(scalar: Scalar) -> Option<(&'static str, Features)> {
    Some(match (scalar.kind, scalar.width) {
        (ScalarKind::Sint, 4) => ("i32", Features::empty()),
        (ScalarKind::Uint, 4) => ("u32", Features::empty()),
        (ScalarKind::Float, 4) => ("f32", Features::empty()),
        (ScalarKind::Sint, 8) => ("i64", Features::SHADER_INT64),
        (ScalarKind::Uint, 8) => ("u64", Features::SHADER_INT64),
        (ScalarKind::Float, 8) => ("f64", Features::SHADER_INT64 | Features::SHADER_F64),
        _ => return None,
    })
}

/// The `operate` that calls `combine` on the values of a built-in format.
fn builtin_glue(argument: &TypeInner, dtype: DType) -> Result<(String, Features)> {
    let scalar = match dtype {
        DType::I8 | DType::I16 | DType::I32 => Scalar::I32,
        DType::U8 | DType::U16 | DType::U32 => Scalar::U32,
        DType::F16 | DType::Bf16 | DType::F32 => Scalar::F32,
        DType::I64 => Scalar::I64,
        DType::U64 => Scalar::U64,
        DType::F64 => Scalar::F64,
        DType::Bool => Scalar::BOOL,
    };
    let (name, features) = number_type(scalar).unwrap_or(("bool", Features::empty()));
    if *argument != TypeInner::Scalar(scalar) {
        return Err(invalid(format!("a kernel for {dtype} is `fn combine(a: {name}, b: {name}) -> {name}`")));
    }
    let combined = match dtype {
        DType::Bool => "u32(combine(bool(a), bool(b)))".to_owned(),
        _ => format!("bitcast<allfold_Value>(combine(bitcast<{name}>(a), bitcast<{name}>(b)))"),
    };
    let glue = format!(
        "fn allfold_operate(a: allfold_Value, b: allfold_Value) -> allfold_Value {{
            return allfold_widen(allfold_narrow({combined}));
        }}"
    );
    Ok((glue, features))
}

/// A format and an `operate` for a struct.
///
/// WGSL cannot cast words to a struct, and an array of structs could start only where a binding
/// does. So each number in it is converted on its own.
fn struct_glue(module: &Module, ty: Handle<naga::Type>, bytes: usize) -> Result<(String, Features)> {
    let naga::Type { name: Some(name), inner: TypeInner::Struct { span, .. } } = &module.types[ty] else {
        return Err(invalid("a kernel for your own struct must combine two WGSL structs"));
    };
    if *span as usize != bytes {
        return Err(invalid(format!(
            "the WGSL struct {name} has {span} bytes, but the Rust struct has {bytes}"
        )));
    }
    let mut numbers = Vec::new();
    collect_numbers(module, ty, "value".to_owned(), 0, &mut numbers)?;
    let (mut loads, mut stores, mut features) = (String::new(), String::new(), Features::empty());
    for (path, offset, scalar) in numbers {
        let (number, needed) = number_type(scalar).ok_or_else(|| unstorable(&path))?;
        features |= needed;
        let (low, high) = (format!("bits[{}]", offset / 4), format!("bits[{}]", offset / 4 + 1));
        if scalar.width == 4 {
            loads += &format!("{path} = bitcast<{number}>({low});\n");
            stores += &format!("{low} = bitcast<u32>({path});\n");
        } else {
            loads += &format!("{path} = bitcast<{number}>(u64({low}) | (u64({high}) << 32u));\n");
            stores += &format!("{low} = u32(bitcast<u64>({path}) & 0xfffffffflu);\n");
            stores += &format!("{high} = u32(bitcast<u64>({path}) >> 32u);\n");
        }
    }
    let glue = format!(
        "alias allfold_Value = {name};
        fn allfold_widen(bits: allfold_Bits) -> allfold_Value {{ var value: allfold_Value; {loads} return value; }}
        fn allfold_narrow(value: allfold_Value) -> allfold_Bits {{ var bits: allfold_Bits; {stores} return bits; }}
        fn allfold_operate(a: allfold_Value, b: allfold_Value) -> allfold_Value {{ return combine(a, b); }}"
    );
    Ok((glue, features))
}

/// Appends the path, the byte offset and the type of every number within the `ty` at `path`.
fn collect_numbers(
    module: &Module,
    ty: Handle<naga::Type>,
    path: String,
    offset: u32,
    numbers: &mut Vec<(String, u32, Scalar)>,
) -> Result<()> {
    let mut vector = |path: &str, offset: u32, len: u32, scalar: Scalar| {
        numbers
            .extend((0..len).map(|i| (format!("{path}[{i}]"), offset + i * u32::from(scalar.width), scalar)));
    };
    match module.types[ty].inner {
        TypeInner::Scalar(scalar) => numbers.push((path, offset, scalar)),
        TypeInner::Vector { size, scalar } => vector(&path, offset, size as u32, scalar),
        TypeInner::Matrix { columns, rows, scalar } => {
            let stride = (rows as u32).next_power_of_two() * u32::from(scalar.width);
            for column in 0..columns as u32 {
                vector(&format!("{path}[{column}]"), offset + column * stride, rows as u32, scalar);
            }
        }
        TypeInner::Array { base, size: ArraySize::Constant(len), stride } => {
            for index in 0..len.get() {
                collect_numbers(module, base, format!("{path}[{index}]"), offset + index * stride, numbers)?;
            }
        }
        TypeInner::Struct { ref members, .. } => {
            for member in members {
                let path = format!("{path}.{}", member.name.as_deref().unwrap_or_default());
                collect_numbers(module, member.ty, path, offset + member.offset, numbers)?;
            }
        }
        _ => return Err(unstorable(&path)),
    }
    Ok(())
}

fn unstorable(path: &str) -> crate::DeviceError {
    let field = path.trim_start_matches("value.");
    unsupported(format!("the WGSL struct's field {field} is not made of 32-bit or 64-bit numbers"))
}
