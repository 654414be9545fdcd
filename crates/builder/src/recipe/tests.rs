use super::*;

const STANDARD: &str = "FROM python:3.11-slim AS base\nWORKDIR $BENTO_PATH\n\
    COPY --chown=bentoml:bentoml ./env/python ./env/python/\n\
    RUN --mount=type=secret,id=TOKEN --mount=type=cache,target=/root/.cache install\n\
    COPY --chown=bentoml:bentoml . ./\nRUN rm -rf /var/lib/{apt,cache,log}\nEXPOSE 3000\n\
    RUN chmod +x /home/bentoml/bento/env/docker/entrypoint.sh\nUSER bentoml\n";

fn recipe(dockerfile: &str, more: &[(&str, &str)]) -> Recipe {
    let files =
        [(DOCKERFILE, dockerfile), (ENTRYPOINT, ""), ("env/python/needs", "a"), ("src/a.py", "")];
    let mut tree = FileTree::of(&[&files[..], more].concat());
    tree.add("linked", TreeEntry::Symlink { target: "src".into() }).unwrap();
    Recipe::read(&tree, &[]).unwrap()
}

#[test]
fn the_environment_is_the_dockerfile_without_the_code() {
    let Recipe { base, secrets, steps, environment, .. } = recipe(STANDARD, &[]);
    assert_eq!(
        (base.unwrap(), secrets, steps.len()),
        ("python:3.11-slim".into(), ["TOKEN".into()].into(), 3)
    );
    let environment = environment.unwrap();
    assert!(
        environment
            .dockerfile
            .ends_with("install\nRUN rm -rf /var/lib/{apt,cache,log}\nEXPOSE 3000\nUSER bentoml\n")
    );
    assert_eq!(
        (environment.paths, environment.chmod_entrypoint),
        (vec!["env/python".to_owned()], true)
    );
}

#[test]
fn only_what_the_early_steps_can_see_changes_the_environment() {
    let digest = |dockerfile, more| recipe(dockerfile, more).environment.unwrap().digest;
    let original = digest(STANDARD, &[]);
    assert_eq!(
        original,
        digest(STANDARD, &[("src/a.py", "new"), ("models/m/1/w", ""), ("env/python-old", "")])
    );
    assert_ne!(original, digest(STANDARD, &[("env/python/needs", "b")]));
    assert_ne!(original, digest(STANDARD, &[("env/python/wheels/a.whl", "")]));
    assert_ne!(original, digest(&STANDARD.replace("3000", "3001"), &[]));
}

#[test]
fn a_dockerfile_cannot_have_the_bento_hashed_without_end() {
    let copies = "COPY env ./again/\n".repeat(400);
    let Recipe { steps, environment, .. } =
        recipe(&STANDARD.replace("WORKDIR", &format!("{copies}WORKDIR")), &[]);
    assert!((1..20).contains(&steps.len()) && environment.is_err(), "{}", steps.len());
}

#[test]
fn a_changed_requirement_keeps_the_steps_before_it() {
    let (old, new) =
        (recipe(STANDARD, &[]).steps, recipe(STANDARD, &[("env/python/needs", "b")]).steps);
    assert_eq!(
        Vec::from_iter(old.iter().zip(&new).map(|(old, new)| old == new)),
        [true, false, false]
    );
}

#[test]
fn whatever_could_see_the_code_calls_for_a_full_build_and_says_why() {
    for (from, to, why) in [
        (
            "EXPOSE 3000",
            "RUN ./env/docker/setup_script",
            "line 7 (RUN) of the Dockerfile comes after",
        ),
        ("EXPOSE 3000", "WORKDIR /", "line 7 (WORKDIR)"),
        ("EXPOSE 3000", "COPY . ./", "line 7 (COPY)"),
        ("EXPOSE 3000", "FROM base", "several stages"),
        ("{apt,cache,log}", "{apt,cache,log} src", "line 6 (RUN)"),
        ("type=cache", "type=bind", "line 4 (RUN) of the Dockerfile may read"),
        ("type=cache,", "", "line 4 (RUN)"),
        ("type=cache", "type=cache,from=other", "line 4 (RUN)"),
        (" install", " <<END", "here-document"),
        ("FROM", "# escape=`\nFROM", "escape"),
        ("./env/python ", "./env/* ", "line 3 (COPY)"),
        ("./env/python ", "$PART ", "line 3 (COPY)"),
        ("./env/python ", "linked ", "line 3 (COPY)"),
        ("./env/python ", "--from=other ./env/python ", "line 3 (COPY)"),
        (" . ./", " . /app", "line 5 (COPY)"),
        ("bentoml:bentoml . ", "root . ", "line 5 (COPY)"),
        ("$BENTO_PATH", "/app", "line 5 (COPY)"),
        ("python:3.11-slim", "$BASE", "base image"),
    ] {
        let refusal = recipe(&STANDARD.replace(from, to), &[]).environment.unwrap_err();
        assert!(refusal.contains(why), "{to}: {refusal}");
    }
    assert!(recipe(STANDARD, &[(".dockerignore", "")]).environment.is_err());
    assert!(recipe(STANDARD, &[("src/.dockerignore", "")]).environment.is_ok());
    assert!(check_context_and_arguments(&FileTree::of(&[]), &["BENTO_USER_UID".into()]).is_err());
}

#[test]
fn a_preamble_follows_each_from() {
    let text = with_preamble("FROM a \\\n AS b\nRUN c\nfrom d", &["ARG E".into()]);
    assert_eq!(text, "FROM a \\\n AS b\nARG E\nRUN c\nfrom d\nARG E\n");
}

#[test]
fn a_scrambled_dockerfile_never_gets_an_environment_that_holds_the_code() {
    let mut random = fastrand::Rng::with_seed(1);
    let odd = ["\\", "\\\n", "\r\n", "\n", "#", "é", "<<A", "--", "[\"", "$", "${", "..", "/", "*"];
    let (standard, mut fast) = (Vec::from_iter(STANDARD.split_inclusive([' ', '\n'])), 0);
    for _ in 0..1000 {
        let mut words = standard.clone();
        for _ in 0..random.usize(1..4) {
            let pool: &[&str] = if random.bool() { &odd } else { &standard };
            words[random.usize(..standard.len())] = pool[random.usize(..pool.len())];
        }
        let text = words.concat();
        let tree = FileTree::of(&[(DOCKERFILE, &text), (ENTRYPOINT, ""), ("src/a.py", "")]);
        if let Ok(Recipe { environment: Ok(environment), .. }) = Recipe::read(&tree, &[]) {
            let holds_code = |path: &String| ["", ".", "src", "src/a.py"].contains(&path.as_str());
            assert!(!environment.paths.iter().any(holds_code), "{text}");
            fast += 1;
        }
    }
    assert!((1..1000).contains(&fast), "{fast} took the fast path");
}
