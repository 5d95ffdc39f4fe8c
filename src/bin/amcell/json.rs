//! Between JSON and the values of MessagePack services, for `amcell call`.

use rmpv::Value;

use crate::Result;

/// The value in `text`. Objects keep their order.
pub fn parse(text: &str) -> Result<Value> {
    Ok(serde_json::from_str(text.trim_start_matches('\u{FEFF}')).map_err(|error| {
        format!("the arguments are not JSON ({error}); write them as in '{{\"key\": \"text\"}}'")
    })?)
}

/// `value` as one line of JSON.
pub fn print(value: Value) -> Result<String> {
    Ok(serde_json::to_string(&printable(value))?)
}

/// Replaces what JSON lacks, so that nothing is printed as `null` or refused.
fn printable(value: Value) -> Value {
    match value {
        Value::F32(_) | Value::F64(_) if !value.as_f64().is_some_and(f64::is_finite) => {
            value.to_string().into()
        }
        Value::Array(list) => Value::Array(list.into_iter().map(printable).collect()),
        Value::Map(entries) => {
            let are_names =
                entries.iter().all(|(key, _)| key.is_str() || matches!(key, Value::Integer(_)));
            let entries =
                entries.into_iter().map(|(key, value)| (printable(key), printable(value)));
            if are_names {
                Value::Map(entries.collect())
            } else {
                Value::Array(entries.map(|(key, value)| Value::Array(vec![key, value])).collect())
            }
        }
        other => other,
    }
}

/// Makes numbers of the keys of each object whose keys are all integers, as JSON can only quote them. Returns
/// whether there was one.
pub fn unquote_keys(value: &mut Value) -> bool {
    let number = |key: &Value| {
        serde_json::from_str(key.as_str()?).ok().filter(|it| matches!(it, Value::Integer(_)))
    };
    let mut has_changed = false;
    match value {
        Value::Array(list) => list.iter_mut().for_each(|each| has_changed |= unquote_keys(each)),
        Value::Map(entries) => {
            let numbers: Vec<_> = entries
                .iter()
                .map(|(key, _)| number(key))
                .collect::<Option<_>>()
                .unwrap_or_default();
            has_changed = !numbers.is_empty();
            entries.iter_mut().zip(numbers).for_each(|((key, _), number)| *key = number);
            entries.iter_mut().for_each(|(_, each)| has_changed |= unquote_keys(each));
        }
        _ => {}
    }
    has_changed
}

/// A call's arguments as they travel: names and values in turns. `declared` has the server's declaration of each,
/// if that is known, and they are otherwise sent in the order given.
pub fn arguments(given: Option<Value>, declared: Option<&[String]>) -> Result<Value> {
    let name_of = |declared: &str| declared.split(':').next().unwrap_or_default().to_owned();
    let mut given = match (given, declared) {
        (None, _) => Vec::new(),
        (Some(Value::Map(entries)), _) => entries,
        (Some(Value::Array(list)), Some(declared)) if list.len() <= declared.len() => {
            declared.iter().map(|each| name_of(each).into()).zip(list).collect()
        }
        (Some(Value::Array(_)), Some(_)) => return Err("there are too many arguments".into()),
        _ => return Err("expected an object with the arguments by name: {\"NAME\": VALUE}".into()),
    };
    let Some(declared) = declared else { return Ok(in_turns(given)) };
    let names = Vec::from_iter(declared.iter().map(|each| Value::from(name_of(each))));
    if let Some((unknown, _)) = given.iter().find(|(name, _)| !names.contains(name)) {
        return Err(format!("there is no argument {unknown}").into());
    }
    let mut ordered = Vec::new();
    for (name, declaration) in names.into_iter().zip(declared) {
        let has_default = declaration.contains(" = ");
        match given.iter().position(|(known, _)| *known == name) {
            Some(place) => ordered.push(given.remove(place)),
            None if has_default && given.is_empty() => break,
            None if has_default => {
                return Err(format!("give {name} too, as a later argument is given").into());
            }
            None if declaration.contains(": Option<") => ordered.push((name, Value::Nil)),
            None => return Err(format!("the argument {name} is missing").into()),
        }
    }
    match given.first() {
        Some((twice, _)) => Err(format!("the argument {twice} is given twice").into()),
        None => Ok(in_turns(ordered)),
    }
}

fn in_turns(arguments: Vec<(Value, Value)>) -> Value {
    if arguments.is_empty() {
        return Value::Nil;
    }
    Value::Array(arguments.into_iter().flat_map(<[_; 2]>::from).collect())
}
