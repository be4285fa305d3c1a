//! The parameters of a structured primitive, which stand before the `call` that has its tensors.
//! ```text
//! product !batch(0:0) !contract(2:1)
//! grouped rows
//! attention !causal !masked !scale(0.125) !backward
//! convolution !stride(2, 2) !padding(1, 1) !dilation(1, 1) !groups(1) !transposed !backward
//! recurrent lstm !reverse !absent(7) !packed !backward
//! cumulative sum, 1
//! sort stable, 1 !descending
//! tiled 1, 1, 0 !stores !softmax !precise { a kernel }    # products, sums and totals
//! ```

use firesteel_ir::DType;
use firesteel_ir::kernel::Kernel;
use firesteel_ir::structured::{
    Attention, Cell, Convolution, Grouped, Operation, Product, Recurrent, Scan, ScanFold, Sort, SortKind, Tiled,
};

use crate::names::name_of;
use crate::parser::Parser;
use crate::printer::{tag, tag_list};
use crate::scalar::print_element;
use crate::{Parsed, Text};

const CELLS: [Cell; 4] = [Cell::Lstm, Cell::Gru, Cell::Tanh, Cell::Relu];
const FOLDS: [ScanFold; 5] = [ScanFold::Sum, ScanFold::Prod, ScanFold::LogSumExp, ScanFold::Min, ScanFold::Max];
const SORTS: [SortKind; 4] = [SortKind::Stable, SortKind::Unstable, SortKind::Top, SortKind::UnsortedTop];

pub fn print_operation(op: &Operation) -> String {
    let pairs =
        |name, pairs: &[[usize; 2]]| tag_list(name, pairs.iter().map(|[left, right]| format!("{left}:{right}")));
    let parts = match op {
        Operation::Product(Product { batch, contracted, scales }) => {
            let scales = tag_list("scales", scales.iter().flatten().copied().map(print_element));
            vec!["product".into(), pairs("batch", batch), pairs("contract", contracted), scales]
        }
        Operation::Grouped(ragged) => vec![format!("grouped {}", name_of(ragged))],
        &Operation::Attention(Attention { causal, masked, scale, backward }) => vec![
            "attention".into(),
            tag("causal", causal),
            tag("masked", masked),
            tag_list("scale", scale.map(print_element)),
            tag("backward", backward),
        ],
        Operation::Convolution(Convolution { stride, padding, dilation, groups, transposed, backward }) => vec![
            "convolution".into(),
            tag_list("stride", stride),
            tag_list("padding", padding),
            tag_list("dilation", dilation),
            tag_list("groups", [groups]),
            tag("transposed", *transposed),
            tag("backward", *backward),
        ],
        Operation::Recurrent(Recurrent { cell, reverse, backward, absent, packed }) => vec![
            format!("recurrent {}", name_of(cell)),
            tag("reverse", *reverse),
            tag_list("absent", absent),
            tag("packed", *packed),
            tag("backward", *backward),
        ],
        Operation::Scan(Scan { fold, dim }) => vec![format!("cumulative {}, {dim}", name_of(fold))],
        &Operation::Sort(Sort { kind, dim, descending }) => {
            vec![format!("sort {}, {dim}", name_of(kind)), tag("descending", descending)]
        }
        Operation::Tiled(Tiled { products, sums, totals, stores, softmax, precise, kernel }) => {
            let body: String = crate::print(kernel).lines().map(|line| format!("  {line}\n")).collect();
            let tags = [tag("stores", *stores), tag("softmax", *softmax), tag("precise", *precise)].concat();
            vec![format!("tiled {products}, {sums}, {totals}"), tags, format!(" {{\n{body}}}")]
        }
    };
    parts.concat()
}

impl Parser<'_> {
    /// The parameters that come next, if any do.
    pub fn operation(&mut self) -> Parsed<Option<Operation>> {
        let pair = |p: &mut Self| Ok([p.number()?, p.after(":", Self::number)?]);
        Ok(Some(if self.eat("product")? {
            let (batch, contracted) = (self.tagged_list("!batch", pair)?, self.tagged_list("!contract", pair)?);
            let element = |p: &mut Self| p.element(DType::F64);
            let scales = self.tagged("!scales", |p| Ok([element(p)?, p.after(",", element)?]))?;
            Operation::Product(Product { batch, contracted, scales })
        } else if self.eat("grouped")? {
            Operation::Grouped(self.choice("a ragged dimension", &Grouped::ALL)?)
        } else if self.eat("attention")? {
            Operation::Attention(Attention {
                causal: self.eat("!causal")?,
                masked: self.eat("!masked")?,
                scale: self.tagged("!scale", |p| p.element(DType::F64))?,
                backward: self.eat("!backward")?,
            })
        } else if self.eat("convolution")? {
            Operation::Convolution(Convolution {
                stride: self.tagged_list("!stride", Self::number)?,
                padding: self.tagged_list("!padding", Self::number)?,
                dilation: self.tagged_list("!dilation", Self::number)?,
                groups: self.tagged("!groups", Self::number)?.unwrap_or(1),
                transposed: self.eat("!transposed")?,
                backward: self.eat("!backward")?,
            })
        } else if self.eat("recurrent")? {
            Operation::Recurrent(Recurrent {
                cell: self.choice("a kind of cell", &CELLS)?,
                reverse: self.eat("!reverse")?,
                absent: self.tagged_list("!absent", Self::number)?,
                packed: self.eat("!packed")?,
                backward: self.eat("!backward")?,
            })
        } else if self.eat("cumulative")? {
            Operation::Scan(Scan { fold: self.choice("a fold", &FOLDS)?, dim: self.after(",", Self::number)? })
        } else if self.eat("sort")? {
            let (kind, dim) = (self.choice("a kind of sort", &SORTS)?, self.after(",", Self::number)?);
            Operation::Sort(Sort { kind, dim, descending: self.eat("!descending")? })
        } else if self.eat("tiled")? {
            let (products, sums, totals) =
                (self.number()?, self.after(",", Self::number)?, self.after(",", Self::number)?);
            let (stores, softmax, precise) = (self.eat("!stores")?, self.eat("!softmax")?, self.eat("!precise")?);
            let kernel = self.inline_block(Kernel::parse)?;
            Operation::Tiled(Tiled { products, sums, totals, stores, softmax, precise, kernel })
        } else {
            return Ok(None);
        }))
    }
}
