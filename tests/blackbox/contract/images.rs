use crate::world::World;

#[test]
fn an_image_is_pulled_and_one_that_the_registry_lacks_is_an_error() {
    let world = World::new();
    let image = format!(
        "{}/tools",
        std::env::var("NAPBOX_TEST_REGISTRY").expect("scripts/test sets this")
    );
    world.sh(&format!("docker rmi {image}:1"));
    let ran = world.sh(&format!(
        "napbox create job --image {image}:1 >&2; napbox exec job echo hi"
    ));
    assert!(
        ran.stdout == "hi" && ran.stderr.contains("pulling"),
        "{ran:?}"
    );
    world.fails(
        &format!("napbox create other --image {image}:absent"),
        1,
        &["cannot pull", "check the name"],
    );
}
