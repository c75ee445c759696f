//! A policy in a configuration file.
#![cfg(feature = "serde")]

use tickgate::Policy;

#[test]
fn a_config_holds_the_text_form_and_gets_the_parsers_error() {
    type Config = std::collections::BTreeMap<String, Policy>;
    type Reader = fn(&str) -> Result<Config, String>;
    let readers: [Reader; 3] = [
        |text| toml::from_str(&format!("api = \"{text}\"")).map_err(|error| error.to_string()),
        |text| {
            serde_json::from_str(&format!("{{\"api\": \"{text}\"}}"))
                .map_err(|error| error.to_string())
        },
        |text| serde_norway::from_str(&format!("api: {text}")).map_err(|error| error.to_string()),
    ];
    for read in readers {
        let config = read("100/s burst 20").unwrap();
        assert_eq!(
            serde_json::to_string(&config).unwrap(),
            r#"{"api":"token_bucket 100/s burst 20"}"#
        );
        assert!(read("100/M").unwrap_err().contains("a minute or a month"));
    }
}
