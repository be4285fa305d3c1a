//! Numbers and text, for people.

/// With so many significant digits, as C's `%g` prints it.
pub fn significant(number: f64, digits: usize) -> String {
    let scientific = format!("{number:.*e}", digits - 1);
    let Some((mantissa, exponent)) = scientific.split_once('e') else { return scientific };
    let exponent: i32 = exponent.parse().unwrap_or_default();
    if (-4..digits as i32).contains(&exponent) {
        let decimals = (digits as i32 - 1 - exponent) as usize;
        without_trailing_zeros(&format!("{number:.decimals$}")).to_owned()
    } else {
        format!("{}e{exponent:+03}", without_trailing_zeros(mantissa))
    }
}

fn without_trailing_zeros(decimal: &str) -> &str {
    if decimal.contains('.') { decimal.trim_end_matches('0').trim_end_matches('.') } else { decimal }
}

pub fn time(seconds: f64) -> String {
    let (scale, unit) = match seconds {
        0.9995.. => (1.0, "s"),
        0.9995e-3.. => (1e3, "ms"),
        _ => (1e6, "us"),
    };
    format!("{} {unit}", significant(seconds * scale, 3))
}

pub fn size(bytes: i64) -> String {
    match (bytes.max(1).ilog2() / 10).min(3) {
        0 => format!("{bytes} B"),
        power => {
            format!("{:.1} {}", bytes as f64 / 1024f64.powi(power as i32), ["KiB", "MiB", "GiB"][power as usize - 1])
        }
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Text that stays on its line, in a comment or a picture.
pub fn printable(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}'), " ")
}

/// Replaces each `$name` of a template. The values are not searched.
pub fn fill(template: &str, fields: &[(&str, String)]) -> String {
    let mut pieces = template.split('$');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let found = fields.iter().find_map(|(name, value)| Some((value, piece.strip_prefix(name)?)));
        let (value, rest) = found.expect("the template names only these fields");
        text += value;
        text += rest;
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_significant_digits() {
        let printed = [0.0, 0.642_31, 4.7, 100.0, 999.6, 3.3e-5, f64::INFINITY].map(|number| significant(number, 3));
        assert_eq!(printed, ["0", "0.642", "4.7", "100", "1e+03", "3.3e-05", "inf"]);
        assert_eq!([time(0.9996), time(0.012_34), time(5e-6)], ["1 s", "12.3 ms", "5 us"]);
        assert_eq!([size(0), size(1023), size(1536), size(1 << 41)], ["0 B", "1023 B", "1.5 KiB", "2048.0 GiB"]);
    }
}
