//! Averages safetensors checkpoints, one for each rank.
//!
//! ```sh
//! cargo build --release --example average_checkpoints
//! allfold run --ranks 2 -- target/release/examples/average_checkpoints OUT IN0 IN1
//! ```
//!
//! Float and complex tensors are averaged. Integer and `bool` tensors and the metadata are those of
//! `IN0`. Floats of 8 bits or fewer are refused: such weights mean nothing without their scales.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Instant,
};

use allfold::{Communicator, DType, Host, ReduceOp};
use anyhow::{Context, Result, bail};
use safetensors::{Dtype, SafeTensors, tensor::Metadata};

fn main() -> ExitCode {
    let paths: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    match Communicator::from_env().map_err(Into::into).and_then(|world| run(&world, &paths)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("average_checkpoints: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(world: &Communicator, paths: &[PathBuf]) -> Result<()> {
    let ranks = world.world_size();
    let Some((output, inputs)) = paths.split_first().filter(|(_, inputs)| inputs.len() == ranks) else {
        bail!("usage: average_checkpoints OUT IN0 IN1 ..., with one input for each rank (there are {ranks})");
    };
    let input = &inputs[world.rank()];

    let start = Instant::now();
    let mut checkpoint = Checkpoint::load(input)
        .with_context(|| format!("cannot load {}", input.display()))
        // The others learn why, and not just that this rank has gone.
        .inspect_err(|error| world.abort(&format!("{error:#}")))?;
    require_same_tensors(world, &checkpoint, inputs)?;
    let loaded = Instant::now();
    let (tensors, bytes) = checkpoint.average(world)?;
    let averaged = Instant::now();

    if world.rank() == 0 {
        checkpoint.save(output).with_context(|| format!("cannot write {}", output.display()))?;
        // It was written as a private temporary file.
        fs::set_permissions(output, fs::metadata(input)?.permissions())?;
        let link = world.link_to(1).unwrap_or("no link");
        println!(
            "averaged {tensors} tensors ({:.1} MB) of {ranks} checkpoints over {link}",
            bytes as f64 / 1e6
        );
        let (load, average, save) = (loaded - start, averaged - loaded, averaged.elapsed());
        println!("load {load:.1?}, all-reduce {average:.1?}, write {save:.1?}");
    }
    Ok(())
}

/// Fails on every rank, naming a tensor, unless all checkpoints have the same names, types and shapes.
fn require_same_tensors(world: &Communicator, checkpoint: &Checkpoint, inputs: &[PathBuf]) -> Result<()> {
    let all = world.on(&Host).all_gather_v_new(checkpoint.listing().as_bytes())?;
    let text = str::from_utf8(&all.buffer)?;
    let listing =
        |rank: usize| text[all.offsets[rank]..all.offsets[rank + 1]].lines().collect::<BTreeSet<_>>();
    for rank in 1..world.world_size() {
        for (owner, other) in [(0, rank), (rank, 0)] {
            if let Some(tensor) = listing(owner).difference(&listing(other)).next() {
                let (owner, other) = (inputs[owner].display(), inputs[other].display());
                bail!("the checkpoints differ: {owner} has {tensor}, but {other} does not");
            }
        }
    }
    Ok(())
}

/// A safetensors file in memory.
struct Checkpoint {
    file: Vec<u8>,
    header: Metadata,
}

impl Checkpoint {
    fn load(path: &Path) -> Result<Self> {
        let file = fs::read(path)?;
        let (_, header) = SafeTensors::read_metadata(&file)?;
        Ok(Self { file, header })
    }

    /// One line for each tensor.
    fn listing(&self) -> String {
        let tensors = self.header.tensors().into_iter();
        tensors.map(|(name, info)| format!("{name:?} as {} {:?}\n", info.dtype, info.shape)).collect()
    }

    /// Averages the float tensors where they lie in the file. Returns their number and their bytes.
    fn average(&mut self, world: &Communicator) -> Result<(usize, usize)> {
        let data_start = self.file.len() - self.header.data_len();
        // Files may order their tensors differently, but ranks must make their calls in one order.
        let mut tensors = Vec::from_iter(self.header.tensors());
        tensors.sort_by(|(a, _), (b, _)| a.cmp(b));

        let (mut count, mut bytes) = (0, 0);
        for (name, info) in tensors {
            let dtype = averaged_as(info.dtype).with_context(|| format!("cannot average {name:?}"))?;
            let Some(dtype) = dtype else { continue };
            let data = &mut self.file[data_start..][info.data_offsets.0..info.data_offsets.1];
            let calls = world.on(&Host).as_type(dtype);
            calls.all_reduce(data, ReduceOp::Avg).with_context(|| format!("cannot average {name:?}"))?;
            count += 1;
            bytes += data.len();
        }
        Ok((count, bytes))
    }

    /// Writes a temporary file and renames it, so that `path` never holds half a checkpoint.
    fn save(&self, path: &Path) -> Result<()> {
        let tensors = SafeTensors::deserialize(&self.file)?;
        Ok(safetensors::serialize_to_file(tensors.iter(), self.header.metadata().clone(), path)?)
    }
}

/// The type in which a tensor is averaged, or `None` if it is copied.
fn averaged_as(dtype: Dtype) -> Result<Option<DType>> {
    use Dtype::*;
    Ok(match dtype {
        F16 => Some(DType::F16),
        BF16 => Some(DType::Bf16),
        // A complex mean is the mean of each part.
        F32 | C64 => Some(DType::F32),
        F64 => Some(DType::F64),
        BOOL | I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64 => None,
        _ => bail!("its type is {dtype}; convert the checkpoints to floats of 16 bits or more"),
    })
}

#[cfg(test)]
mod tests {
    use std::{collections::HashMap, thread, time::Duration};

    use allfold::{bf16, f16};
    use safetensors::tensor::TensorView;

    use super::*;

    type Tensor = (&'static str, Dtype, Vec<usize>, Vec<u8>);

    fn tensors(value: f32, step: i64) -> Vec<Tensor> {
        let values = [value, -2.0 * value];
        vec![
            ("half", Dtype::F16, vec![2], bytemuck::bytes_of(&values.map(f16::from_f32)).into()),
            ("brain", Dtype::BF16, vec![2], bytemuck::bytes_of(&values.map(bf16::from_f32)).into()),
            ("double", Dtype::F64, vec![2], bytemuck::bytes_of(&values.map(f64::from)).into()),
            ("empty", Dtype::F32, vec![0], vec![]),
            ("step", Dtype::I64, vec![], step.to_le_bytes().into()),
            ("weight", Dtype::F32, vec![1, 2], bytemuck::bytes_of(&values).into()),
            ("complex", Dtype::C64, vec![1], bytemuck::bytes_of(&values).into()),
        ]
    }

    fn file(tensors: &[Tensor], origin: &str) -> Vec<u8> {
        let views = tensors
            .iter()
            .map(|(name, dtype, shape, data)| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
        safetensors::serialize(views, Some(HashMap::from([("origin".into(), origin.into())]))).unwrap()
    }

    /// Each rank's error if it had one, and the output if there is one.
    fn average(files: &[Vec<u8>]) -> (Vec<Option<String>>, Option<Vec<u8>>) {
        let folder = tempfile::tempdir().unwrap();
        let mut paths = vec![folder.path().join("out")];
        for (rank, file) in files.iter().enumerate() {
            paths.push(folder.path().join(format!("in{rank}")));
            fs::write(&paths[rank + 1], file).unwrap();
        }
        let worlds =
            Communicator::builder().timeout(Duration::from_secs(30)).connect_local(files.len()).unwrap();
        let errors = thread::scope(|scope| {
            let paths = &paths;
            let ranks: Vec<_> =
                worlds.into_iter().map(|world| scope.spawn(move || run(&world, paths))).collect();
            ranks
                .into_iter()
                .map(|rank| rank.join().unwrap().err().map(|error| format!("{error:#}")))
                .collect()
        });
        (errors, fs::read(&paths[0]).ok())
    }

    #[track_caller]
    fn assert_every_rank_says(files: &[Vec<u8>], words: &str) {
        let (errors, output) = average(files);
        assert!(
            errors.iter().all(|error| error.as_ref().is_some_and(|error| error.contains(words))),
            "{errors:?}"
        );
        assert_eq!(output, None);
    }

    #[test]
    fn floats_are_averaged_and_the_rest_comes_from_the_first_file() {
        let inputs = [(1.0, 10, "first"), (2.5, 20, "second"), (8.5, 60, "the third")];
        let (errors, output) =
            average(&inputs.map(|(value, step, origin)| file(&tensors(value, step), origin)));
        assert_eq!(errors, [None, None, None]);
        assert_eq!(output, Some(file(&tensors(4.0, 10), "first")));
    }

    #[test]
    fn a_different_name_shape_or_type_is_an_error_on_every_rank() {
        let changes: [fn(&mut Vec<Tensor>); 4] = [
            |tensors| tensors[5].0 = "bias",
            |tensors| tensors[5].1 = Dtype::I32,
            |tensors| tensors[5].2 = vec![2, 1],
            |tensors| drop(tensors.remove(5)),
        ];
        for change in changes {
            let (usual, mut odd) = (file(&tensors(1.0, 0), ""), tensors(1.0, 0));
            change(&mut odd);
            assert_every_rank_says(
                &[usual.clone(), usual, file(&odd, "")],
                r#"in0 has "weight" as F32 [1, 2]"#,
            );
        }
    }

    #[test]
    fn floats_of_8_bits_or_fewer_are_refused() {
        use Dtype::*;
        for dtype in [F8_E4M3, F8_E5M2, F8_E8M0, F8_E4M3FNUZ, F8_E5M2FNUZ, F6_E2M3, F6_E3M2, F4] {
            let files =
                [1, 2].map(|byte| file(&[("weight", dtype, vec![8], vec![byte; dtype.bitsize()])], ""));
            assert_every_rank_says(&files, &format!(r#"cannot average "weight": its type is {dtype};"#));
        }
    }

    #[test]
    fn a_damaged_file_is_named_on_every_rank() {
        assert_every_rank_says(&[file(&tensors(1.0, 0), ""), b"not a checkpoint".to_vec()], "in1: ");
    }
}
