//! Pages whose token is the key of their last item, so that inserts never shift them.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use slipway_messages::rest::Page;
use slipway_store::RowPage;
use utoipa::IntoParams;

use crate::problem::{Failure, Result};

const DEFAULT_SIZE: u32 = 100;
const MAX_SIZE: u32 = 1000;

#[derive(Default, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The most items in the page.
    #[param(minimum = 1, maximum = 1000, default = 100)]
    pub page_size: Option<u32>,
    /// The `nextPageToken` of the page before.
    pub page_token: Option<String>,
}

impl Paging {
    pub fn size(&self) -> Result<u32> {
        match self.page_size.unwrap_or(DEFAULT_SIZE) {
            size @ 1..=MAX_SIZE => Ok(size),
            _ => Err(Failure::bad_request(format!("pageSize must be from 1 to {MAX_SIZE}."))),
        }
    }

    pub fn after<K: DeserializeOwned>(&self) -> Result<Option<K>> {
        let read = |token| serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok();
        let invalid = || Failure::bad_request("pageToken is not a nextPageToken of this list.");
        let token = self.page_token.as_deref().filter(|token| !token.is_empty());
        token.map(|token| read(token).ok_or_else(invalid)).transpose()
    }
}

/// Makes a page from rows with their keys, and skips a row that could not be parsed.
pub fn page<K: Serialize, T>(RowPage { items, has_more }: RowPage<(K, Option<T>)>) -> Page<T> {
    let next_page_token = items.last().filter(|_| has_more).map(|(key, _)| {
        BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(key).expect("keys are plain values"))
    });
    Page { items: items.into_iter().filter_map(|(_, item)| item).collect(), next_page_token }
}

/// The page that follows the key `after`, of items that are all in memory.
pub fn page_of<K: Ord + Serialize, T>(
    items: impl Iterator<Item = T>,
    key: impl Fn(&T) -> K,
    after: Option<K>,
    size: u32,
) -> Page<T> {
    let mut items = Vec::from_iter(items.map(|item| (key(&item), Some(item))));
    items.retain(|(key, _)| after.as_ref().is_none_or(|after| key > after));
    items.sort_by(|a, b| a.0.cmp(&b.0));
    let has_more = items.len() > size as usize;
    items.truncate(size as usize);
    page(RowPage { items, has_more })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_with_more_behind_it_has_a_token() {
        let of = |has_more| page(RowPage { items: vec![(1, Some("a")), (2, None)], has_more });
        assert_eq!(of(false).next_page_token, None);
        let next = Paging { page_token: of(true).next_page_token, page_size: None };
        assert_eq!((of(true).items, next.after().unwrap()), (vec!["a"], Some(2)));
    }

    #[test]
    fn a_damaged_token_is_refused_or_is_some_key() {
        let items = vec![((7, "x".repeat(40)), Some(()))];
        let token = page(RowPage { items, has_more: true }).next_page_token.unwrap();
        slipway_fuzz::texts(&[&token], |token| {
            let paging = Paging { page_size: None, page_token: Some(token.into()) };
            paging.after::<(u32, String)>().is_ok()
        });
    }

    #[test]
    fn bad_sizes_and_tokens_are_refused() {
        for size in [0, MAX_SIZE + 1, u32::MAX] {
            assert!(Paging { page_size: Some(size), page_token: None }.size().is_err());
        }
        for token in ["?", "e30"] {
            let paging = Paging { page_size: None, page_token: Some(token.into()) };
            assert!(paging.after::<u32>().is_err());
        }
    }
}
