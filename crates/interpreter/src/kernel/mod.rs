//! The oracle for back ends: an interpreter of kernels, and random kernels to hold a back end against it.
//!
//! A back end's property test is a loop over seeds:
//! ```text
//! let case = Case::generate(seed, Target::Cpu);
//! case.check(|buffers| compile(&case.kernel).launch(buffers, &case.params));
//! ```

mod case;
mod generate;
mod interpret;

pub use case::{Case, ulps_apart};
pub use generate::Target;
pub(crate) use interpret::Fold;
pub use interpret::interpret;

#[cfg(test)]
mod tests {
    use firesteel_ir::kernel::{Action, Address, Axis, Effect, Inst, Int, Kernel, Op, Write};
    use firesteel_ir::{DType, Reduction};

    use super::*;

    fn launch(case: &Case, buffers: &mut [&mut [u8]]) -> Result<(), firesteel_ir::kernel::Fault> {
        interpret(&case.kernel, buffers, &case.params).unwrap().pop().map_or(Ok(()), Err)
    }

    /// `out[row] = Σ x[row, column]` over 2 rows of 3 floats.
    fn row_sums() -> Kernel {
        let address = |buffer, strides| Address { buffer, offset: Int::Const(0), strides, indirect: None };
        let mut kernel = Kernel {
            rows: vec![Int::Const(2)],
            spaces: vec![vec![Int::Const(3)]],
            buffers: vec![DType::F32; 2],
            ..Kernel::default()
        };
        let strides = vec![(Axis::Row(0), Int::Const(3)), (Axis::Inner { space: 0, axis: 0 }, Int::Const(1))];
        let mut push = |op| kernel.insts.push(Inst { dtype: DType::F32, op });
        let value = push(Op::Load { address: address(0, strides), mask: None });
        let value = push(Op::Reduce { op: Reduction::Sum, value, space: 0 });
        let address = address(1, vec![(Axis::Row(0), Int::Const(1))]);
        kernel.effects.push(Effect { space: None, action: Action::Store { address, value, write: Write::Assign } });
        kernel
    }

    fn bytes(floats: &[f32]) -> Vec<u8> {
        floats.iter().flat_map(|float| float.to_le_bytes()).collect()
    }

    #[test]
    fn sums_do_not_lose_small_terms() {
        let mut buffers = [bytes(&[1.0, 2.0, 3.0, 1e30, 1.0, -1e30]), bytes(&[9.0; 2])];
        assert_eq!(interpret(&row_sums(), &mut buffers, &[]), Ok(Vec::new()));
        assert_eq!(buffers[1], bytes(&[6.0, 1.0]));
    }

    #[test]
    fn a_load_out_of_bounds_is_an_error() {
        let error = interpret(&row_sums(), &mut [bytes(&[0.0; 5]), bytes(&[0.0; 2])], &[]).unwrap_err();
        assert_eq!(error.0, "index 5 is outside the 5 elements of buffer 0");
    }

    #[test]
    fn generated_kernels_are_valid_and_tell_a_launch_from_none() {
        let mut idle_passes = 0;
        for seed in 0..400 {
            let case = Case::generate(seed, if seed % 2 == 0 { Target::Cpu } else { Target::Gpu });
            case.check(|buffers| launch(&case, buffers));
            idle_passes += usize::from(case.compare(|_| Ok(())).is_ok());
        }
        assert!(idle_passes < 60, "{idle_passes} kernels have no visible effect");
    }
}
