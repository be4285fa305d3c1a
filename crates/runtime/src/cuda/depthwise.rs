//! Makes a launch of a depthwise convolution on a GPU. Its kernel only lists the buffers and the parameters.

use firesteel_cuda::{Depthwise, DepthwiseResult, Template};
use firesteel_ir::program::{Program, Routine};
use firesteel_ir::structured::Convolution;
use firesteel_ir::{BrokenIr, DType};

use super::builder::{Builder, RoutineLaunch};

pub(super) fn launch_of(
    Routine { structured, epilogue, .. }: &Routine,
    convolution: &Convolution,
    program: &Program,
) -> Result<RoutineLaunch, BrokenIr> {
    let (tensors, call) = (structured.tensors(), &structured.call);
    let ty = &program.buffers[tensors[0].buffer];
    let has_kernels = matches!(ty.dtype, DType::BF16 | DType::F16) && epilogue.is_none();
    let windows = structured.windows(&program.buffers);
    let Some([input, weight, output]) = convolution.as_depthwise(call, &windows).filter(|_| has_kernels) else {
        return Err(BrokenIr("a GPU has no routine for this convolution".to_owned()));
    };

    let mut builder = Builder::new("convolution", ty.device);
    tensors.iter().for_each(|tensor| _ = builder.buffer(tensor.buffer, ty.dtype));
    let results = match convolution.backward {
        false => vec![(DepthwiseResult::Output, [0, 1, 2])],
        true => {
            let gradients = [(DepthwiseResult::InputGradient, [0, 2]), (DepthwiseResult::WeightGradient, [1, 0])];
            let wanted = gradients.into_iter().zip(&call.results).filter(|(_, result)| result.tensor().is_some());
            wanted.zip(3..).map(|(((kind, [a, b]), _), result)| (kind, [a, b, result])).collect()
        }
    };
    let pair = |steps: &[usize]| [0, 1].map(|dim| steps[dim] as u32);
    let depthwise = Depthwise {
        channels: weight.sizes[0].hint() as u32,
        taps: [2, 3].map(|dim| weight.sizes[dim].hint() as u32),
        stride: pair(&convolution.stride),
        padding: pair(&convolution.padding),
        input: [2, 3].map(|dim| builder.int(&input.sizes[dim])),
        output: [2, 3].map(|dim| builder.int(&output.sizes[dim])),
        images: builder.int(&input.sizes[0]),
        results,
    };
    Ok(builder.finish("convolution", Template::Depthwise(depthwise), call))
}
