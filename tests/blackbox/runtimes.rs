//! Real work in the larger runtimes, under the default hardening.

use crate::world::World;

#[test]
fn media_transcodes_a_clip_and_resizes_a_picture() {
    let work = "ffmpeg -v error -f lavfi -i testsrc=duration=1:size=320x240 in.avi && ffmpeg -v error -i in.avi out.mp4 &&
        ffprobe -v error -show_entries stream=codec_name -of csv=p=0 out.mp4 && ffmpeg -v error -i out.mp4 -frames:v 1 big.png &&
        vips resize big.png small.jpg 0.5 && vipsheader -f width small.jpg";
    assert_eq!(
        World::new().ok(&format!("napbox run --runtime media '{work}'")),
        "h264\n160"
    );
}

#[test]
fn the_browser_takes_a_screenshot_and_finds_a_violation() {
    let world = World::new();
    world.write(
        "page.html",
        "<html lang=en><title>t</title><main><h1>Hi</h1><img src=x></main>",
    );
    world.write(
        "audit.mjs",
        r#"
        import { chromium } from "playwright";
        import AxeBuilder from "@axe-core/playwright";
        const browser = await chromium.launch();
        const page = await (await browser.newContext()).newPage();
        await page.goto("file:///workspace/page.html");
        await page.screenshot({ path: "shot.png" });
        console.log((await new AxeBuilder({ page }).analyze()).violations.map((it) => it.id).join());
        await browser.close();"#,
    );
    assert_eq!(world.ok("napbox run --runtime browser --timeout 2m --in page.html --out shot.png audit.mjs; head -c 4 shot.png | tail -c 3"), "image-alt\nPNG");
    let elsewhere = r#"cd /tmp; node -e "require(\"playwright\"); require(\"axe-core\")"; echo "import \"axe-core\"" >a.mjs; node a.mjs"#;
    world.ok(&format!(
        "napbox create job --runtime browser; napbox exec job 'set -e; {elsewhere}'"
    ));
    assert_eq!(world.info("job")["spec"]["shm"], "512MiB");
}

#[test]
fn each_runtime_holds_its_tools_and_nothing_of_the_host() {
    let world = World::new();
    let tools = [
        ("python", "python pip"),
        ("node", "node npm"),
        ("bun", "bun"),
        ("deno", "deno"),
        ("bash", "bash ls apt-get"),
        ("node-python", "node npm python3 pip git curl"),
    ];
    for (runtime, tools) in tools {
        world.ok(&format!(
            "napbox run --runtime {runtime} 'for tool in {tools}; do $tool --version || exit; done'"
        ));
        let image = format!("napbox/{runtime}:{}", env!("CARGO_PKG_VERSION"));
        let baked = world.ok(&format!("docker inspect -f '{{{{.Config.Env}}}}' {image}; docker run --rm --network none {image} find /.napbox /root /usr/local/share/ca-certificates -type f -size +0 -not -name '.*'"));
        assert!(
            baked.lines().count() == 1
                && !baked.to_lowercase().contains("proxy")
                && !baked.contains("CERT"),
            "{baked}"
        );
    }
}
