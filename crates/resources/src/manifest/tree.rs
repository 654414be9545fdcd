//! Builds JSON values, with their lines beside them, from the YAML parser's events.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput, options};

use super::{MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUES, ReadError, scalar};
use crate::problem::Segment;

const STANDARD_TAGS: &str = "tag:yaml.org,2002:";
/// A file's text may double through anchors and aliases.
const MAX_TEXT_BYTES: usize = 2 * MAX_FILE_BYTES;
/// A copied value can take almost 1 KiB, and the Ray reconciler parses aliases too, in Serve
/// configs.
const MAX_COPIES: usize = 200_000;

/// Where a value and all that is in it were written. A field's line is that of its key.
#[derive(Clone, Debug, Default)]
pub(super) struct Lines {
    pub line: usize,
    /// The line of an earlier field with the same key.
    pub replaces: Option<usize>,
    pub children: BTreeMap<Segment, Lines>,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub value: Value,
    pub lines: Lines,
}

impl Node {
    /// Takes a field out of a mapping. A missing one is null.
    pub fn take(&mut self, key: &str) -> Self {
        let value = self.value.get_mut(key).map(Value::take).unwrap_or_default();
        let lines = self.lines.children.remove(&Segment::Field(key.to_owned()));
        Self { value, lines: lines.unwrap_or_default() }
    }

    /// The items of a list. Null has none.
    pub fn into_items(self) -> Result<Vec<Self>, ReadError> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => {
                let nodes = items.into_iter().zip(self.lines.children.into_values());
                Ok(nodes.map(|(value, lines)| Self { value, lines }).collect())
            }
            _ => Err(ReadError::new(self.lines.line, "expected a list")),
        }
    }
}

/// Counts what parsing one file allocates. A few lines of aliases can expand to billions of values.
#[derive(Default)]
pub(super) struct Allocations {
    values: usize,
    copies: usize,
    text_bytes: usize,
}

impl Allocations {
    fn count(&mut self, text_bytes: usize, depth: usize, line: usize) -> Result<(), ReadError> {
        self.values += 1;
        self.text_bytes += text_bytes;
        let message = if depth > MAX_DEPTH {
            format!("values are nested more than {MAX_DEPTH} deep")
        } else if self.values > MAX_VALUES {
            format!("the file has over {MAX_VALUES} values, counting what aliases repeat")
        } else if self.copies > MAX_COPIES {
            format!("aliases repeat over {MAX_COPIES} values")
        } else if self.text_bytes > MAX_TEXT_BYTES {
            format!("aliases repeat over {} MiB of text", MAX_TEXT_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(ReadError::new(line, message))
    }

    fn count_copy(&mut self, value: &Value, depth: usize, line: usize) -> Result<(), ReadError> {
        self.copies += 1;
        self.count(value.as_str().map_or(0, str::len), depth, line)?;
        for item in value.as_array().into_iter().flatten() {
            self.count_copy(item, depth + 1, line)?;
        }
        for (key, field) in value.as_object().into_iter().flatten() {
            self.count(key.len(), depth, line)?;
            self.count_copy(field, depth + 1, line)?;
        }
        Ok(())
    }
}

/// Parses each document of `text`, which starts after `lines_before` lines of its file.
pub(super) fn parse(
    text: &str,
    lines_before: usize,
    allocations: &mut Allocations,
) -> Result<Vec<Node>, ReadError> {
    let parser = Parser::new_from_str_with_options(text, options! { emit_comments: false });
    let mut builder = Builder { parser, lines_before, allocations, anchors: HashMap::new() };
    let mut documents = Vec::new();
    loop {
        match builder.next()? {
            (Event::StreamEnd, _) => return Ok(documents),
            (event, line) if event.is_node() => documents.push(builder.node(event, line, 0)?),
            _ => {}
        }
    }
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    lines_before: usize,
    allocations: &'a mut Allocations,
    anchors: HashMap<usize, Node>,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<(Event<'a>, usize), ReadError> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, self.lines_before + span.start.line())),
            Some(Err(error)) => {
                let line = error.marker().line();
                let column = error.marker().col() + 1;
                let message =
                    format!("not valid YAML or JSON at column {column}: {}", error.info());
                Err(ReadError::new(self.lines_before + line, message))
            }
            None => Ok((Event::StreamEnd, self.lines_before + 1)),
        }
    }

    fn node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Node, ReadError> {
        self.allocations.count(event.scalar().map_or(0, |(text, _)| text.len()), depth, line)?;
        let mut lines = Lines { line, ..Lines::default() };
        let value = match &event {
            Event::Scalar(text, style, _, tag) => {
                // As for kubectl, a scalar with a tag of the author's own is a string.
                let tag = tag
                    .as_ref()
                    .map(|tag| tag.suffix_in_namespace(STANDARD_TAGS).unwrap_or("str".into()));
                scalar::resolve(text, *style == ScalarStyle::Plain, tag.as_deref())
                    .map_err(|message| ReadError::new(line, message))?
            }
            Event::SequenceStart(..) => self.list(&mut lines, depth)?,
            Event::MappingStart(..) => self.mapping(&mut lines, depth)?,
            Event::Alias(id) => {
                let Some(node) = self.anchors.get(id) else {
                    return Err(ReadError::new(line, "an alias cannot be inside its own anchor"));
                };
                self.allocations.count_copy(&node.value, depth, line)?;
                lines.children.clone_from(&node.lines.children);
                node.value.clone()
            }
            _ => return Err(ReadError::new(line, "expected a value")),
        };
        let node = Node { value, lines };
        if let Some(id) = event.anchor_id() {
            self.allocations.count_copy(&node.value, depth, line)?;
            self.anchors.insert(id, node.clone());
        }
        Ok(node)
    }

    fn list(&mut self, lines: &mut Lines, depth: usize) -> Result<Value, ReadError> {
        let mut items = Vec::new();
        loop {
            let item = match self.next()? {
                (Event::SequenceEnd, _) => return Ok(items.into()),
                (event, line) => self.node(event, line, depth + 1)?,
            };
            lines.children.insert(Segment::Index(items.len()), item.lines);
            items.push(item.value);
        }
    }

    fn mapping(&mut self, lines: &mut Lines, depth: usize) -> Result<Value, ReadError> {
        let mut fields = Map::new();
        let mut merged = Vec::new();
        loop {
            let (event, line) = match self.next()? {
                (Event::MappingEnd, _) => break,
                next => next,
            };
            let is_merge = event.scalar() == Some(("<<", ScalarStyle::Plain));
            let key = key_text(self.node(event, line, depth + 1)?)?;
            let (event, value_line) = self.next()?;
            let mut field = self.node(event, value_line, depth + 1)?;
            if is_merge {
                let is_list = field.value.is_array();
                merged.extend(if is_list { field.into_items()? } else { vec![field] });
                continue;
            }
            let segment = Segment::Field(key.clone());
            field.lines.line = line;
            field.lines.replaces = lines.children.get(&segment).map(|earlier| earlier.line);
            lines.children.insert(segment, field.lines);
            fields.insert(key, field.value);
        }
        merged.into_iter().try_for_each(|source| merge(source, &mut fields, lines))?;
        Ok(fields.into())
    }
}

fn key_text(key: Node) -> Result<String, ReadError> {
    match key.value {
        Value::String(text) => Ok(text),
        value @ (Value::Bool(_) | Value::Number(_)) => Ok(value.to_string()),
        Value::Null => Err(ReadError::new(key.lines.line, "a key cannot be empty or null")),
        _ => Err(ReadError::new(
            key.lines.line,
            "a key must be text; if this is a template's {{ placeholder }}, fill it in first",
        )),
    }
}

/// Adds the fields of `source` that are not there yet.
fn merge(
    source: Node,
    fields: &mut Map<String, Value>,
    lines: &mut Lines,
) -> Result<(), ReadError> {
    let Value::Object(more) = source.value else {
        return Err(ReadError::new(source.lines.line, "<< takes a mapping or a list of mappings"));
    };
    for (key, value) in more {
        fields.entry(key).or_insert(value);
    }
    for (segment, child) in source.lines.children {
        lines.children.entry(segment).or_insert(child);
    }
    Ok(())
}
