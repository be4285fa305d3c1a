//! Puts what Dynamo says of a graph in words for its user.

use rustc_hash::FxHashMap;

use super::{Line, Report};

const BRANCH: &str = "Python branches on a tensor's value; torch.where or torch.cond would stay in the graph";

/// In the place of a reason that is only the name of one of Dynamo's own functions.
pub fn break_reason(reason: &str) -> String {
    let plain = match reason.trim().split(' ').next() {
        Some("step_unsupported") => "Something in this statement cannot be traced, and Dynamo cannot resume after it",
        Some("generic_jump") => BRANCH,
        _ if reason.starts_with("Data-dependent branching") => BRANCH,
        _ => reason.trim(),
    };
    plain.to_owned()
}

/// Dynamo records its limit of recompiles as a graph break, and does not name the function. That is taken to be the one
/// which has been compiled most often.
pub fn move_recompile_limit(report: &mut Report) {
    let is_limit = |reason: &str| reason.contains("recompile_limit") || reason.contains("recompile limit");
    if report.graph_breaks.extract_if(.., |found| is_limit(&found.reason)).count() == 0 {
        return;
    }
    let mut compiles = FxHashMap::<_, usize>::default();
    let counts = report
        .graphs
        .iter()
        .map(|graph| *compiles.entry((&graph.function, &graph.line)).and_modify(|count| *count += 1).or_insert(1));
    if let Some((_, last)) = counts.zip(0usize..).max() {
        report.graphs[last].reached_limit = true;
    }
}

/// PyTorch's optimizers break the graph on purpose, and their user can do nothing about that.
pub fn is_in_optimizer(line: &Line) -> bool {
    line.as_ref().is_some_and(|(file, _)| file.contains("/torch/optim/"))
}

/// One line of a reason. Dynamo's explanation names what it could not trace, and its title does not.
pub fn break_cause(reason: &str) -> String {
    let explanation = reason.lines().find_map(|line| line.trim().strip_prefix("Explanation: "));
    explanation.or(reason.lines().next()).unwrap_or_default().to_owned()
}

/// What to do about a graph break, by the words of its reason.
pub fn break_remedy(reason: &str) -> &'static str {
    let remedies: [(&[&str], _); 5] = [
        (&["branches on"], "Keep the condition in the graph, or decide it outside the function"),
        (
            &["item()", "tolist()", "dynamic shape"],
            "Use firesteel.compile, which keeps such numbers and sizes in the graph",
        ),
        (&["print", "logg"], "Move the printing or logging out of the compiled function"),
        (&["graph_break"], "Remove the call of graph_break"),
        (&["disable"], "Call the disabled function before or after the compiled one"),
    ];
    let otherwise = "Move this statement out of the compiled function. With fullgraph=True, Dynamo says more";
    choose(reason, &remedies).or(choose(&break_cause(reason), &remedies)).unwrap_or(otherwise)
}

/// What to do about a recompile, by the guard that failed.
pub fn recompile_remedy(reason: &str) -> &'static str {
    let otherwise = "Keep this value the same on every call, or use it outside the function";
    let remedies: [(&[&str], _); 6] = [
        (&["size mismatch", "size()"], "Compile with dynamic=True, or pad the inputs to one size"),
        (&["stride mismatch"], "Pass the tensor in one layout, for example through contiguous()"),
        (&["dtype", "rank mismatch", "dispatch key", "requires_grad"], "Pass the same kind of tensor on every call"),
        (&["global_state", "training"], "Grad mode, autocast, train() and eval() each need their own compile, once"),
        (&[" == '", "len("], otherwise),
        (&[" == "], "Pass a number that changes as a tensor, or compile with dynamic=True"),
    ];
    choose(reason, &remedies).unwrap_or(otherwise)
}

/// The first remedy one of whose words is in the first line of `reason`.
fn choose(reason: &str, remedies: &[(&[&str], &'static str)]) -> Option<&'static str> {
    let title = reason.trim().lines().next()?.to_lowercase();
    let title = title.split("  # ").next()?;
    remedies.iter().find(|(words, _)| words.iter().any(|word| title.contains(word))).map(|(_, remedy)| *remedy)
}

/// A reason for a recompile, without the number of the compile whose guard it was and the comment after the guard.
pub fn failed_guard(reason: &str) -> &str {
    let is_number = |text: &str| text.chars().all(|letter| letter.is_ascii_digit() || "/_".contains(letter));
    let guard = reason.split_once(": ").filter(|(number, _)| is_number(number)).map_or(reason, |(_, guard)| guard);
    guard.split("  # ").next().unwrap_or(guard).trim_end()
}

/// The last line that a message names, as a traceback does or as our own warnings do.
pub fn line_in(message: &str) -> Line {
    message.lines().skip(1).collect::<Vec<_>>().iter().rev().find_map(|line| {
        let place = line.trim().split_once(", in ")?.0;
        let (file, number) = match place.strip_prefix("File \"") {
            Some(quoted) => quoted.rsplit_once("\", line ")?,
            None => place.rsplit_once(':')?,
        };
        Some((file.to_owned(), number.parse().ok().filter(|&number| number > 0)?))
    })
}

/// Dynamo makes a function of its own from what follows a graph break, and again after each further one.
pub fn function_name(name: &str) -> String {
    let resumed = name.trim_start_matches("torch_dynamo_resume_in_");
    let Some((mut function, line)) = split_line(resumed).filter(|_| resumed != name) else { return name.to_owned() };
    while let Some((outer, _)) = split_line(function) {
        function = outer;
    }
    format!("{function} from line {line}")
}

fn split_line(name: &str) -> Option<(&str, u32)> {
    let (function, line) = name.rsplit_once("_at_")?;
    Some((function, line.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_that_resumes_is_named_for_the_users_and_the_last_line() {
        let twice = "torch_dynamo_resume_in_torch_dynamo_resume_in_look_at_me_at_7_at_12";
        assert_eq!([twice, "step_at_3"].map(function_name), ["look_at_me from line 12", "step_at_3"]);
    }
}
