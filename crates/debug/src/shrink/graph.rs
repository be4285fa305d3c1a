//! Shrinks a failing graph. A node that is dropped leaves the value that it had in eager behind, as an argument.

use std::time::{Duration, Instant};

use serde::Deserialize;

use super::minimize;

/// All that shrinking knows of a node.
#[derive(Deserialize)]
pub struct Node {
    pub role: Role,
    /// The positions of earlier nodes.
    pub operands: Vec<usize>,
    /// Whether it gives a tensor or a number, which a graph can return.
    pub is_value: bool,
    /// For a setting of the thread, a key that is equal for those that replace one another.
    pub variable: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Input,
    /// A constant or a body, which comes with the nodes that use it.
    Attribute,
    Operator,
    /// It takes one of its operand's results, and stays or goes with that.
    Pick,
    /// These begin and end in pairs, so they are not dropped one by one.
    Setting,
    Output,
}

/// Some of a graph's nodes, in order, and those of them that are returned.
#[derive(Debug, PartialEq, Eq)]
pub struct Part {
    pub nodes: Vec<usize>,
    pub results: Vec<usize>,
}

/// Shows `fails` ever smaller parts. The last that failed has no operator and no result that it could do without.
///
/// At most `longest` operators are dropped at once. When `patience` runs out, the smallest part so far has to do.
pub fn shrink<E>(
    graph: &[Node],
    longest: usize,
    patience: Duration,
    mut fails: impl FnMut(&Part) -> Result<bool, E>,
) -> Result<(), E> {
    let start = Instant::now();
    let mut fails = |part: &Part| Ok(start.elapsed() < patience && fails(part)?);
    let with_role = |role| (0..graph.len()).filter(move |&node| graph[node].role == role);
    let settings: Vec<usize> = with_role(Role::Setting).collect();
    let returned_inputs = returned(graph).filter(|&node| graph[node].role == Role::Input);
    let operators = returned_inputs.chain(with_role(Role::Operator)).collect();
    let operators = minimize(operators, longest, |some| Ok(!some.is_empty() && fails(&part(graph, some, &settings))?))?;

    // The last is tried although it drops no node, as the whole graph may have arguments that nothing uses.
    let mut choices = vec![Vec::new(), without_empty_regions(graph, &operators, &settings), settings];
    choices.dedup();
    for settings in choices {
        let smallest = part(graph, &operators, &settings);
        if fails(&smallest)? {
            let Part { nodes, results } = smallest;
            let returning = |results: &[usize]| Part { nodes: nodes.clone(), results: results.to_vec() };
            minimize(results, usize::MAX, |some| Ok(!some.is_empty() && fails(&returning(some))?))?;
            break;
        }
    }
    Ok(())
}

fn returned(graph: &[Node]) -> impl Iterator<Item = usize> {
    graph.iter().filter(|node| node.role == Role::Output).flat_map(|output| output.operands.iter().copied())
}

/// It returns what it has of the whole graph's results, and then the values that it does not use up, latest first.
fn part(graph: &[Node], operators: &[usize], settings: &[usize]) -> Part {
    let mut is_kept = vec![false; graph.len()];
    operators.iter().chain(settings).for_each(|&node| is_kept[node] = true);
    let (mut is_used, mut escapes) = (vec![false; graph.len()], vec![false; graph.len()]);
    for (at, node) in graph.iter().enumerate() {
        if node.role == Role::Pick {
            is_kept[at] = node.operands.first().is_some_and(|&source| is_kept[source]);
        }
        for &operand in &node.operands {
            is_used[operand] = true;
            escapes[operand] |= !is_kept[at];
        }
    }
    let nodes: Vec<usize> = (0..graph.len()).filter(|&node| is_kept[node]).collect();
    let mut results: Vec<usize> = returned(graph).filter(|&node| is_kept[node]).collect();
    let is_further_result = |&node: &usize| {
        let is_value = graph[node].is_value && graph[node].role != Role::Setting;
        is_value && (escapes[node] || !is_used[node]) && !results.contains(&node)
    };
    let further: Vec<usize> = nodes.iter().rev().copied().filter(is_further_result).collect();
    results.extend(further);
    Part { nodes, results }
}

/// The `settings`, but for those that are undone or replaced before any of the `operators` runs.
fn without_empty_regions(graph: &[Node], operators: &[usize], settings: &[usize]) -> Vec<usize> {
    let mut nodes = [operators, settings].concat();
    nodes.sort_unstable();
    let mut kept: Vec<usize> = Vec::new();
    for node in nodes {
        let Node { operands, variable, .. } = &graph[node];
        match kept.last_mut().filter(|_| variable.is_some()) {
            Some(last) if operands.contains(last) => _ = kept.pop(),
            Some(last) if graph[*last].variable == *variable => *last = node,
            _ => kept.push(node),
        }
    }
    kept.retain(|&node| graph[node].role == Role::Setting);
    kept
}

#[cfg(test)]
mod tests {
    use super::Role::{Input, Operator, Output, Pick, Setting};
    use super::*;

    /// The last part that has all the nodes `needed`. Every setting is of one variable.
    fn check(graph: &[(Role, &[usize])], needed: &[usize]) -> (Vec<usize>, Vec<usize>) {
        let node = |&(role, operands): &(Role, &[usize])| {
            let variable = (role == Setting).then(String::new);
            Node { role, operands: operands.to_vec(), is_value: true, variable }
        };
        let mut last = Default::default();
        let Ok(()) = shrink(&graph.iter().map(node).collect::<Vec<_>>(), usize::MAX, Duration::MAX, |part| {
            let fails = needed.iter().all(|node| part.nodes.contains(node));
            if fails {
                last = (part.nodes.clone(), part.results.clone());
            }
            Ok::<_, std::convert::Infallible>(fails)
        });
        last
    }

    #[test]
    fn picks_stay_with_their_operator_and_one_result_is_left() {
        let graph: [(Role, &[usize]); 6] =
            [(Input, &[]), (Operator, &[0]), (Pick, &[1]), (Pick, &[1]), (Operator, &[2, 3]), (Output, &[4])];
        assert_eq!(check(&graph, &[1]), (vec![1, 2, 3], vec![3]));
    }

    #[test]
    fn only_the_settings_around_the_fault_stay() {
        let region = |begin: &'static [usize]| [(Setting, &[][..]), (Operator, &[][..]), (Setting, begin)];
        let graph = [&region(&[0])[..], &region(&[3]), &[(Output, &[1, 4])]].concat();
        assert_eq!(check(&graph, &[3, 4]), (vec![3, 4, 5], vec![4]));
        assert_eq!(check(&graph, &[4]), (vec![4], vec![4]));
    }
}
