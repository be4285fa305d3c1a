//! The model file: safetensors whose metadata has a version, a checksum, the signature and the graph.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use crc32fast::Hasher;
use firesteel_ir::graph::Graph;
use serde::Deserialize;

use crate::container::{Contents, Entry, Header, Reader, checksum};
use crate::error::refusing_panics;
use crate::{Error, Model, Result};

/// The version that is written. Every one up to it is read.
pub const VERSION: u64 = 1;

const VERSION_KEY: &str = "firesteel";
/// What comes before the digits of the checksum. Within a JSON string its quotes would be escaped.
const BEFORE_CHECKSUM: &[u8] = br#""crc32":""#;
const NO_CHECKSUM: &str = "00000000";

/// A file of a known version, of which only the header has been read.
pub struct ModelFile {
    reader: Reader,
    /// Of the length and the header.
    sum: Hasher,
}

/// All that a header of any version has in common.
#[derive(Deserialize)]
struct AnyVersion {
    #[serde(rename = "__metadata__")]
    metadata: Option<HashMap<String, serde_json::Value>>,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self> {
        let header = Header::read(path)?;
        check_version(&header.bytes).map_err(|problem| Error::BadFile(problem).in_file(path))?;
        let missing = || Error::BadFile("the file is damaged: it has no checksum".into()).in_file(path);
        let sum = sum_of_header(&header.bytes, checksum_digits(&header.bytes).ok_or_else(missing)?);
        Ok(Self { reader: header.parse()?, sum })
    }

    /// They will be [`Model::weights`].
    pub fn weights(&self) -> &[Entry] {
        self.reader.entries()
    }

    /// Fills `memory`, which has [`Entry::bytes`] for each weight, and reads the program if the checksum holds.
    pub fn read(mut self, mut memory: Vec<&mut [u8]>) -> Result<Model> {
        self.sum.combine(&self.reader.read_and_sum(&mut memory)?);
        let (reader, found) = (&self.reader, format!("{:08x}", self.sum.finalize()));
        let text = |key: &str| reader.texts.get(key).map_or("", String::as_str);
        if text("crc32") != found {
            let problem = "the file is damaged: its contents do not have the checksum that it states";
            return Err(Error::BadFile(problem.into()).in_file(&reader.path));
        }
        reader.check_bools(&memory)?;
        parse(text("signature"), text("graph"), reader.entries().to_vec()).map_err(|error| error.in_file(&reader.path))
    }
}

pub(crate) fn parse(signature: &str, graph: &str, weights: Vec<Entry>) -> Result<Model> {
    refusing_panics(|| {
        let signature = serde_json::from_str(signature).map_err(|it| Error::invalid(format!("its signature: {it}")))?;
        let graph: Graph = firesteel_text::parse(graph).map_err(|it| Error::invalid(format!("its graph, {it}")))?;
        Model::new(signature, graph, weights)
    })
}

/// `weights` has the bytes of each of [`Model::weights`]. The file is replaced at once, or not at all.
pub fn save(path: &Path, model: &Model, weights: Vec<&[u8]>) -> Result<()> {
    let (version, signature, graph) = (VERSION.to_string(), model.signature.to_json(), model.graph_text());
    let texts = [(VERSION_KEY, &*version), ("crc32", NO_CHECKSUM), ("signature", &signature), ("graph", &graph)];
    let mut contents = Contents::new(&texts, model.weights.iter().zip(weights))?;
    let digits = checksum_digits(&contents.header).expect("it was just written");
    let mut sum = sum_of_header(&contents.header, digits.clone());
    contents.data.iter().for_each(|bytes| sum.update(bytes));
    contents.header[digits].copy_from_slice(format!("{:08x}", sum.finalize()).as_bytes());
    contents.write(path)
}

/// It comes before all else, as a newer version may change anything else.
fn check_version(header: &[u8]) -> Result<(), String> {
    let any: AnyVersion = serde_json::from_slice(header).map_err(|error| format!("the header is damaged: {error}"))?;
    let Some(version) = any.metadata.and_then(|mut metadata| metadata.remove(VERSION_KEY)) else {
        return Err("this file has tensors, and is not a firesteel model".into());
    };
    match version.as_str().and_then(|digits| digits.parse().ok()) {
        Some(1..=VERSION) => Ok(()),
        Some(newer @ 1..) => Err(format!(
            "the file has the newer format version {newer}, and firesteel {} reads up to {VERSION}: upgrade it",
            env!("CARGO_PKG_VERSION")
        )),
        _ => Err("the file is damaged: its format version is not a positive number".into()),
    }
}

fn checksum_digits(header: &[u8]) -> Option<Range<usize>> {
    let start = header.windows(BEFORE_CHECKSUM.len()).position(|it| it == BEFORE_CHECKSUM)? + BEFORE_CHECKSUM.len();
    Some(start..start + NO_CHECKSUM.len()).filter(|digits| digits.end <= header.len())
}

/// With zeros for the checksum's own `digits`.
fn sum_of_header(header: &[u8], digits: Range<usize>) -> Hasher {
    let mut sum = checksum(&(header.len() as u64).to_le_bytes());
    [&header[..digits.start], NO_CHECKSUM.as_bytes(), &header[digits.end..]].iter().for_each(|it| sum.update(it));
    sum
}
