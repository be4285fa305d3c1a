//! Checks a scheduled program at the sizes of a run. It depends on no pass, and so covers a pass that a file has misled.

use firesteel_ir::kernel::{Address, Int, Kernel, Op};
use firesteel_ir::program::{Buffer, Launch, Param, Program, Step, View};
use firesteel_ir::{Bindings, BrokenIr, Element, ensure};

use super::{Layout, evaluate};

pub fn program(program: &Program, bindings: &Bindings) -> Result<(), BrokenIr> {
    program.verify()?;
    let spans = program.buffers.values().map(|ty| Layout::of(ty, bindings).map(|layout| layout.span));
    let checker = Checker { program, bindings, spans: spans.collect::<Result<_, _>>()? };
    for step in &program.steps {
        let call = match step {
            &Step::Reuse { from, to } => {
                ensure!(checker.span(to) <= checker.span(from), "{to} is larger than the buffer that it reuses");
                continue;
            }
            Step::Routine(routine) => Some(&routine.structured.call),
            Step::Call(call) | Step::Start { call, .. } => Some(call),
            _ => None,
        };
        let mut views = call.into_iter().flat_map(|call| call.operands().into_iter().chain(call.tensor_results()));
        views.try_for_each(|view| checker.view(view))?;
        step.launches().try_for_each(|launch| checker.launch(launch))?;
    }
    program.outputs.iter().try_for_each(|output| checker.view(output))?;
    program.bodies().try_for_each(|body| self::program(body, bindings))
}

/// For a program whose sizes cannot be known before it runs: it must leave all its work to the library.
pub fn only_calls(program: &Program) -> Result<(), BrokenIr> {
    let is_whole = |view: &View| view.window.is_none();
    let is_call = |step: &Step| match step {
        Step::Call(call) => !call.has_regions() && call.operands().into_iter().all(is_whole),
        other => matches!(other, Step::Release(_)),
    };
    ensure!(program.steps.iter().all(is_call) && program.outputs.iter().all(is_whole), "a size has no source");
    program.verify()
}

struct Checker<'a> {
    program: &'a Program,
    bindings: &'a Bindings,
    /// Of each buffer.
    spans: Vec<i64>,
}

impl Checker<'_> {
    fn span(&self, buffer: Buffer) -> i64 {
        self.spans[buffer.as_u32() as usize]
    }

    fn view(&self, View { buffer, window }: &View) -> Result<(), BrokenIr> {
        let Some(window) = window else { return Ok(()) };
        let span = Layout::new(&window.sizes, &window.strides, self.bindings)?.span;
        let offset = evaluate(&window.offset, self.bindings)?;
        ensure!(span == 0 || (0..=self.span(*buffer) - span).contains(&offset), "a window leaves {buffer}");
        Ok(())
    }

    fn launch(&self, launch: &Launch) -> Result<(), BrokenIr> {
        let (kernel, name) = (&self.program.kernels[launch.kernel], &launch.name);
        let value = |int: Int| match int {
            Int::Const(value) => Ok(i128::from(value)),
            Int::Param { index, .. } => match &launch.params[index] {
                Param::Scalar(scalar) => scalar.evaluate(self.bindings).ok().map(Element::to_i64).map(i128::from),
                Param::Element { .. } => None,
            }
            .ok_or_else(|| BrokenIr(format!("an address in `{name}` depends on data"))),
        };
        for &extent in kernel.rows.iter().chain(kernel.spaces.iter().flatten()) {
            match value(extent)? {
                ..0 => return Err(BrokenIr(format!("`{name}` has a negative extent"))),
                0 => return Ok(()),
                1.. => {}
            }
        }
        for Address { buffer, offset, strides, .. } in affine_addresses(kernel) {
            let [mut first, mut last] = [value(*offset)?; 2];
            for &(axis, stride) in strides {
                let reach = value(stride)? * (value(kernel.extent(axis))? - 1);
                (first, last) = (first.saturating_add(reach.min(0)), last.saturating_add(reach.max(0)));
            }
            // A kernel sees a complex buffer as its parts.
            let (width, buffer) = (kernel.buffers[*buffer].bytes() as i64, launch.buffers[*buffer]);
            let length = self.span(buffer) * self.program.buffers[buffer].dtype.bytes() as i64 / width;
            ensure!(first >= 0 && last < length.into(), "`{name}` leaves {buffer}");
        }
        Ok(())
    }
}

/// Those that every point of their axes touches, and that depend on the position alone.
fn affine_addresses(kernel: &Kernel) -> impl Iterator<Item = &Address> {
    let loads = kernel.insts.values().filter_map(|inst| match &inst.op {
        Op::Load { address, mask: None } => Some(address),
        _ => None,
    });
    loads.chain(kernel.stores().map(|(address, _)| address)).filter(|address| address.indirect.is_none())
}
