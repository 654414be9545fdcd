//! More seeds, each with more objects.

#[tokio::test]
async fn many_extreme_objects_stop_no_other_work() {
    for seed in super::seeds(1..4) {
        super::survives(seed, 6).await;
    }
}
