//! The report in a real browser. `cargo xtask ci report` runs this.

use std::fs;

use serde_json::{Value, json};

use super::{HOSTILE, SAMPLE, WorkFolder, finish, make_hostile};

/// Shows the report in a frame, and puts what it finds there in the place of its own body.
const INSPECTOR: &str = r#"<!doctype html><iframe src="r/report.html" width="WIDTH" height="900"></iframe><script>
onload = () => {
  const page = frames[0].document, all = (selector, within = page) => [...within.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
  const charts = all("figure svg"), labels = chart => all("text", chart);
  const where = (chart, test) => labels(chart).filter(test).map(label => label.textContent.trim());
  document.body.textContent = encodeURIComponent(JSON.stringify({
    first: all("main > section")[0].id,
    headlines: all(".headline").length,
    captions: all("figcaption b").map(caption => caption.textContent),
    blank: charts.filter(chart => box(chart).width < 300 || all("circle", chart).length < 2).length,
    clipped: charts.flatMap(chart => where(chart, one => box(one).left < box(chart).left || box(one).right > box(chart).right)),
    crowded: charts.flatMap(chart => where(chart, one => labels(chart).some(other => other != one && meet(box(one), box(other))))),
    sideways: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    active: all("script, img, link, iframe, [src]").length,
    title: page.title,
    host: all(".setup dd b")[0].textContent,
  }));
};</script>"#;

fn inspect(folder: &WorkFolder, width: u32) -> Value {
    fs::write(folder.0.path().join("inspector.html"), INSPECTOR.replace("WIDTH", &width.to_string()))
        .unwrap();
    let flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update \
                 --disable-sync --hide-scrollbars --allow-file-access-from-files --user-data-dir=profile --dump-dom";
    let mut chromium = folder.program("chromium", flags);
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let dom = finish(chromium.arg(folder.0.path().join("inspector.html")), 0);
    let encoded = dom.split_once("<body>").and_then(|(_, rest)| rest.split_once("</body>")).expect(&dom).0;
    let unescape =
        |part: &str| [&[u8::from_str_radix(&part[..2], 16).unwrap()], &part.as_bytes()[2..]].concat();
    serde_json::from_slice(&encoded.split('%').skip(1).flat_map(unescape).collect::<Vec<u8>>()).expect(&dom)
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_is_whole_on_a_desk_and_on_a_phone() {
    let folder = WorkFolder::new();
    folder.save_sample("hostile.json", make_hostile);
    finish(folder.outboard("compare --out r --merge hostile.json").arg(SAMPLE), 0);
    let captions = [
        "Latency",
        "Bus bandwidth",
        "Overlap",
        "Host CPU",
        "Step time",
        "Step time over its work",
        "Late step",
        "Tail latency",
    ];
    // Each run sets offload against the host and against MPI, and one run is set against the other.
    let expected = json!({
        "first": "verdict", "headlines": 5, "captions": captions, "blank": 0, "clipped": [], "crowded": [], "sideways": 0,
        "active": 0, "title": format!("outboard compare: {HOSTILE}, sample"), "host": HOSTILE,
    });
    for width in [1280, 375] {
        assert_eq!(inspect(&folder, width), expected, "at {width} pixels");
    }
}
