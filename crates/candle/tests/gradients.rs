//! Averaged gradients against their closed forms.

use allfold::{Communicator, ErrorKind};
use allfold_candle::{average_gradients, broadcast_variables};
use candle_core::{DType, Device::Cpu, Tensor, Var};
use candle_nn::VarMap;

/// A 2 × 2 variable for each name, which holds 0, 1, 2 and 3 times `scale`.
fn variables<const N: usize>(names: [&str; N], scale: f64, dtype: DType) -> (VarMap, [Var; N]) {
    let values = Tensor::new(&[[0.0, scale], [2.0 * scale, 3.0 * scale]], &Cpu).unwrap();
    let (map, all) =
        (VarMap::new(), names.map(|_| Var::from_tensor(&values.to_dtype(dtype).unwrap()).unwrap()));
    map.data().lock().unwrap().extend(names.map(str::to_owned).into_iter().zip(all.clone()));
    (map, all)
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

#[test]
fn gradients_of_any_layout_are_averaged_and_missing_ones_count_as_zeros() {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let test = |world: &Communicator| -> anyhow::Result<()> {
            let names = ["squared", "turned", "rare", "unused"];
            let (map, [squared, turned, rare, unused]) =
                variables(names, 1.0 + 2.0 * world.rank() as f64, dtype);
            let mut loss = squared.sqr()?.sum_all()?;
            if world.rank() == 1 {
                loss = (loss + rare.sum_all()?)?;
            }
            let mut gradients = loss.backward()?;
            gradients.insert(&turned, turned.detach().t()?);
            let original = gradients.get(&squared).unwrap().clone();

            average_gradients(world, &map, &mut gradients)?;
            assert_eq!(numbers(gradients.get(&squared).unwrap()), [0.0, 4.0, 8.0, 12.0]);
            assert_eq!(numbers(&original), [0.0, 4.0, 8.0, 12.0], "it was copied");
            assert_eq!(numbers(gradients.get(&turned).unwrap()), [0.0, 4.0, 2.0, 6.0]);
            assert_eq!(numbers(gradients.get(&rare).unwrap()), [0.5; 4]);
            assert!(gradients.get(&unused).is_none());
            Ok(())
        };
        Communicator::run_local(2, |world| test(world).unwrap()).unwrap();
    }
}

#[test]
fn variables_are_paired_by_name() {
    Communicator::run_local(2, |world| {
        let (map, [weight]) = variables(["weight"], 1.0 + world.rank() as f64, DType::F32);
        broadcast_variables(world, &map, 1).unwrap();
        assert_eq!(numbers(&weight), [0.0, 2.0, 4.0, 6.0]);

        let (map, _) = variables([["left", "right"][world.rank()]], 1.0, DType::F32);
        let error = broadcast_variables(world, &map, 0).unwrap_err();
        assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("right [2, 2]"), "{error}");
    })
    .unwrap();
}
