//! Traces and pure graphs as version 1 of the text form wrote them. Users have stored such files, so these never change.

use firesteel_text::Any;

const TEXTS: [&str; 5] = [
    include_str!("version_1/every_construct_of_a_trace.txt"),
    include_str!("version_1/every_construct_of_a_graph.txt"),
    include_str!("version_1/recorded_trace.txt"),
    include_str!("version_1/recorded_graph.txt"),
    include_str!("version_1/recorded_forward.txt"),
];

#[test]
fn stored_texts_parse_with_nothing_lost() {
    for text in TEXTS {
        assert_eq!(Any::parse(text).unwrap().print(), text);
    }
}
