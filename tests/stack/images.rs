//! The layers of image networks reach their kernels, and give the reference's answer.

use crate::kernels::{checked, count, model_of};
use crate::support::{floats, ints, session};

#[test]
fn a_wide_image_goes_to_its_depthwise_filter_a_line_at_a_time() {
    for (first, size, stride) in [(1, 3, 1), (3, 5, 2)] {
        let nodes = format!(
            "a = Conv x w bias auto_pad=SAME_UPPER\nb = Relu a\n\
             y = Conv b d bias group=35 strides={stride},{stride} pads=1,2,2,1"
        );
        let weights = [
            ("w", floats(&[35, 1, first, first])),
            ("d", floats(&[35, 1, size, size])),
            ("bias", floats(&[35])),
        ];
        let kinds = checked(&nodes, &[("x", floats(&[1, 1, 80, 73]))], &weights);
        assert_eq!(count(&kinds, "Conv"), 1, "{kinds:?}");
    }
}

#[test]
fn an_exported_group_normalisation_leaves_the_channels_where_they_lie() {
    let nodes = "c = Conv x w\ng = Reshape c groups\nn = InstanceNormalization g scale scale\n\
                 r = Reshape n image\ny = Conv r v";
    let weights = [
        ("w", floats(&[24, 2, 1, 1])),
        ("groups", ints(&[3], &[0, 4, -1])),
        ("scale", floats(&[4])),
        ("image", ints(&[4], &[2, 24, 19, 17])),
        ("v", floats(&[20, 24, 1, 1])),
    ];
    let kinds = checked(nodes, &[("x", floats(&[2, 2, 19, 17]))], &weights);
    assert_eq!(count(&kinds, "Moments"), 1, "{kinds:?}");
}

#[test]
fn a_transposed_convolution_adds_each_input_times_its_filter() {
    // Sizes that the stride divides and that it does not, dense and depthwise.
    for (size, stride, pad, groups) in
        [(4, 2, 1, 1), (6, 3, 2, 1), (3, 2, 1, 3), (2, 2, 0, 3), (5, 2, 0, 1)]
    {
        let (x, w) = (floats(&[1, 3, 4, 5]), floats(&[3, 1, size, size]));
        let [height, width] = [4, 5].map(|len| (len - 1) * stride + size);
        let mut full = vec![0.0; groups * height * width];
        for (at, value) in x.as_slice::<f32>().unwrap().iter().enumerate() {
            let (channel, y, x) = (at / 20, at / 5 % 4 * stride, at % 5 * stride);
            let filter = &w.as_slice::<f32>().unwrap()[channel * size * size..][..size * size];
            for (tap, weight) in filter.iter().enumerate() {
                let line = channel % groups * height + y + tap / size;
                full[line * width + x + tap % size] += value * weight;
            }
        }
        let lines = full
            .chunks(height * width)
            .flat_map(|image| image.chunks(width).take(height - pad).skip(pad));
        let expected = Vec::from_iter(lines.flat_map(|line| &line[pad..width - pad]));
        let nodes = format!(
            "y = ConvTranspose x w group={groups} strides={stride},{stride} pads={pad},{pad},{pad},{pad}"
        );
        let inputs = [("x", x)];
        let outputs = session(&model_of(&nodes, &inputs, &[("w", w)]), "").run(inputs).unwrap();
        let y = outputs.get("y").unwrap().as_slice::<f32>().unwrap();
        assert_eq!(y.len(), expected.len(), "{nodes}");
        assert!(y.iter().zip(expected).all(|(got, wanted)| (got - wanted).abs() < 1e-5), "{nodes}");
    }
}
