//! Writes any file with a right checksum, by `docs/reference/model-file.md` and with none of the product's code.

use std::path::Path;

use firesteel::Model;
use serde_json::{Value, json};

use crate::Result;

#[derive(Clone)]
pub struct Forged {
    pub header: Value,
    pub data: Vec<u8>,
}

impl Forged {
    pub fn read(path: &Path) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let (length, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        Self { header: serde_json::from_slice(header).unwrap(), data: data.into() }
    }

    /// A model with no weights, whose inputs are `x` and then `y`, and whose outputs are a tuple.
    pub fn of(graph: &str) -> Self {
        let outermost = || graph.lines().filter(|line| !line.starts_with(' ')).flat_map(|line| line.split(';'));
        let inputs = outermost().filter(|line| line.ends_with("= input")).count();
        let outputs = outermost().next_back().unwrap().matches('v').count();
        let argument = |name: &&str| json!({"name": name, "positional": true, "value": "tensor"});
        let arguments: Vec<_> = ["x", "y"][..inputs].iter().map(argument).collect();
        let signature = json!({"arguments": arguments, "results": {"tuple": vec!["tensor"; outputs]}, "tied": {}});
        let metadata = json!({"firesteel": "1", "signature": signature.to_string(), "graph": graph});
        Self { header: json!({"__metadata__": metadata}), data: Vec::new() }
    }

    pub fn text(&mut self, key: &str) -> &mut String {
        let Value::String(text) = &mut self.header["__metadata__"][key] else { panic!("{key} is no text") };
        text
    }

    pub fn bytes(&self) -> Vec<u8> {
        let with_checksum = |sum: u32| {
            let mut header = self.header.clone();
            header["__metadata__"]["crc32"] = format!("{sum:08x}").into();
            let header = header.to_string();
            [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &self.data].concat()
        };
        with_checksum(crc32fast::hash(&with_checksum(0)))
    }
}

pub fn load(bytes: &[u8]) -> Result<Model> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Model::load(&file)?.with_threads(1)
}
