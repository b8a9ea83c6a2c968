//! Shaders translate for Metal and Direct3D 12, which needs no GPU. The other tests run them on Vulkan.

use naga::{
    back::{hlsl, msl},
    valid::{Capabilities, ValidationFlags, Validator},
};
use smallvec::smallvec;
use wgpu::Features;

use super::{
    context::{CALL_SLOTS, MAX_SLOTS},
    custom::join,
    source::{ENTRY_POINT, Load, ShaderSource, Variant, VectorFold},
};
use crate::{DType, ElementType};

/// Every kind of load, alone and in a loop. The operation and the ending are only numbers in the text.
fn vector_fold() -> Variant {
    let loads = [(1, false), (2, true), (0, false), (0, false), (0, true), (3, true), (3, true)];
    let operands = loads.map(|(slot, is_shifted)| Load { slot, is_shifted }).into_iter().collect();
    Variant::Vectors(VectorFold { operation: 0, ending: 0, operands, destinations: smallvec![1, 3] })
}

/// Also checks that the shader uses no more than the `features` that allfold asks for.
fn assert_translates(source: &ShaderSource, features: Features) {
    let mut capabilities = Capabilities::empty();
    capabilities.set(Capabilities::SHADER_INT64, features.contains(Features::SHADER_INT64));
    let words = [CALL_SLOTS, MAX_SLOTS].map(|slots| Variant::Words { slots });
    for variant in words.into_iter().chain((source.element_bytes <= 8).then(vector_fold)) {
        let text = source.text(&variant);
        let module = naga::front::wgsl::parse_str(&text)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&text)));
        let info = Validator::new(ValidationFlags::all(), capabilities)
            .validate(&module)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&text)));

        let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
        let written =
            hlsl::Writer::new(String::new(), &options, &Default::default()).write(&module, &info, None);
        assert!(matches!(&written.unwrap().entry_point_names[..], [Ok(name)] if name == ENTRY_POINT));

        let options = msl::Options { lang_version: (2, 3), ..Default::default() };
        let (_, written) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(matches!(&written.entry_point_names[..], [Ok(name)] if name == ENTRY_POINT));
    }
}

#[test]
fn built_in_shaders_translate_to_msl_and_hlsl() {
    for &dtype in DType::ALL {
        let features = if dtype.size() == 8 { Features::SHADER_INT64 } else { Features::empty() };
        assert_translates(&ShaderSource::builtin(dtype), features);
    }
}

#[test]
fn users_kernels_translate_to_msl_and_hlsl() {
    // A kernel on f64 needs SHADER_F64, which wgpu has only on Vulkan.
    let numbers = DType::ALL.iter().filter(|&&dtype| dtype != DType::F64).map(|&dtype| {
        let name = match dtype {
            DType::I8 | DType::I16 => DType::I32,
            DType::U8 | DType::U16 => DType::U32,
            DType::F16 | DType::Bf16 => DType::F32,
            _ => dtype,
        };
        (dtype.into(), name.to_string(), "")
    });
    let structs = [
        (8, "struct Best { gain: f32, index: u32 }"),
        (24, "struct Best { at: vec2f, gains: array<f32, 2>, rows: u64 }"),
    ];
    let structs =
        structs.map(|(bytes, declaration)| (ElementType::Plain(bytes), "Best".to_owned(), declaration));
    for (element, name, declaration) in numbers.chain(structs) {
        let kernel = format!("{declaration} fn combine(a: {name}, b: {name}) -> {name} {{ return b; }}");
        let (source, features) = join(element, &kernel).unwrap();
        assert_translates(&source, features);
    }
}
