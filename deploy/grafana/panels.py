"""The few kinds of panel that the dashboards are made of."""

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    heatmap,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as common_model
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")

_COLOURS = {
    "healthy": "green",
    "finished": "blue",
    "interrupted": "purple",
    "unsure": "yellow",
    "recovered": "yellow",
    "unwatched": "orange",
    "stalled": "orange",
    "not learning": "red",
    "crashed": "red",
    "diverged": "red",
    "no data": "text",
    "last seen healthy": "text",
    "warning": "orange",
    "critical": "red",
}


def board(uid: str, title: str) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("gradwatch").type(model.DashboardLinkType.DASHBOARDS)
    return (
        dashboard.Dashboard(f"gradwatch: {title}")
        .uid(uid)
        .tags(["gradwatch"])
        .time("now-3h", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.tags(["gradwatch"]).keep_time(True))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
        )
    )


def _query(expression: str, legend: str = "", number: int = 0) -> prometheus.Dataquery:
    query = prometheus.Dataquery().datasource(SOURCE).ref_id(chr(ord("A") + number))
    return query.expr(expression).legend_format(legend)


def _colour(name: str) -> model.FieldColor:
    return model.FieldColor(mode=model.FieldColorModeId.FIXED, fixed_color=name)


def number(
    title: str, expression: str, *, unit: str = "none", alarm: str = "", span: int = 4
) -> stat.Panel:
    """With `alarm`, it takes that colour from 1 on."""
    steps = [model.Threshold(color="text"), *([model.Threshold(1, alarm)] if alarm else [])]
    return (
        stat.Panel()
        .title(title)
        .datasource(SOURCE)
        .with_target(_query(expression).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(common_model.BigValueGraphMode.NONE)
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .unit(unit)
        .span(span)
        .height(4)
    )


def yes_or_no(title: str, expression: str, *, alarm: str) -> stat.Panel:
    words = {"0": model.ValueMappingResult(text="no"), "1": model.ValueMappingResult(text="yes")}
    return number(title, expression, alarm=alarm).mappings([model.ValueMap(options=words)])


def finite_or_not(title: str, expression: str) -> stat.Panel:
    """The whole panel turns red at 1."""
    words = {
        "0": model.ValueMappingResult(text="finite", color="green"),
        "1": model.ValueMappingResult(text="NaN or Inf", color="red"),
    }
    panel = number(title, expression).mappings([model.ValueMap(options=words)])
    return panel.color_mode(common_model.BigValueColorMode.BACKGROUND)


def verdict(expression: str) -> stat.Panel:
    panel = (
        number("Verdict", expression)
        .targets([_query(expression, "{{verdict}}").instant()])
        .text_mode(common_model.BigValueTextMode.NAME)
    )
    for name, colour in _COLOURS.items():
        panel.override_by_name(name, [model.DynamicConfigValue("color", _colour(colour))])
    return panel


def curves(
    title: str, series: dict[str, str], *, unit: str = "short", log: bool = False, span: int = 12
) -> timeseries.Panel:
    """`series` gives each legend's query."""
    legend = common.VizLegendOptions().show_legend(True)
    panel = (
        timeseries.Panel()
        .title(title)
        .datasource(SOURCE)
        .targets([_query(query, name, i).range() for i, (name, query) in enumerate(series.items())])
        .legend(legend.placement(common_model.LegendPlacement.BOTTOM))
        .unit(unit)
        .span(span)
        .height(8)
    )
    if log:
        scale = common.ScaleDistributionConfig().type(common_model.ScaleDistribution.LOG)
        panel.scale_distribution(scale.log(10))
    return panel


def curves_with_band(
    title: str, series: dict[str, str], band: str, *, log: bool = False
) -> timeseries.Panel:
    """It is red from bottom to top where the query `band` gives 1."""
    name = "NaN or Inf"
    style = {
        "color": _colour("red"),
        "min": 0,
        "max": 1,
        "custom.axisPlacement": "hidden",
        "custom.scaleDistribution": {"type": "linear"},
        "custom.lineInterpolation": "stepAfter",
        "custom.lineWidth": 0,
        "custom.fillOpacity": 40,
        "custom.showPoints": "never",
    }
    return curves(title, {**series, name: band}, log=log).override_by_name(
        name, [model.DynamicConfigValue(key, value) for key, value in style.items()]
    )


def heat_map(title: str, expression: str, row: str) -> heatmap.Panel:
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Viridis")
    return (
        heatmap.Panel()
        .title(title)
        .datasource(SOURCE)
        .with_target(_query(expression, row).range())
        .max_data_points(200)
        .calculate(False)
        .color(colours.steps(64))
        # The default hides what is not positive, which most logarithms here are not.
        .filter_values(heatmap.FilterValueRange().le(-1000))
        .rows_frame(heatmap.RowsHeatmapOptions().layout(common_model.HeatmapCellLayout.UNKNOWN))
        .y_axis(heatmap.YAxisConfig().axis_placement(common_model.AxisPlacement.LEFT))
        .mode(common_model.TooltipDisplayMode.SINGLE)
        .show_legend()
        .span(24)
        .height(12)
    )


def rows(title: str, expression: str, value: str, *, span: int = 24) -> table.Panel:
    """A row for each series, with its labels and, under the heading `value`, its value."""
    columns = {"excludeByName": {"Time": True, "__name__": True}, "renameByName": {"Value": value}}
    link = {
        "title": "This job",
        "url": "/d/gradwatch-job?var-job=${__value.raw:percentencode}"
        "&var-owner=${__data.fields.owner:percentencode}"
        "&${datasource:queryparam}&${__url_time_range}",
    }
    page = {"title": "This attempt's page", "url": "${__value.raw}", "targetBlank": True}
    coloured = {name: model.ValueMappingResult(color=colour) for name, colour in _COLOURS.items()}
    return (
        table.Panel()
        .title(title)
        .datasource(SOURCE)
        .with_target(_query(expression).instant().format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=columns))
        .override_by_name("training_job", [model.DynamicConfigValue("links", [link])])
        # The job's link takes the owner as it is shown, so a missing one must not become a dash.
        .override_by_name("owner", [model.DynamicConfigValue("noValue", "")])
        .override_by_name("link", [model.DynamicConfigValue("links", [page])])
        .override_by_regexp("details|path", [model.DynamicConfigValue("custom.inspect", True)])
        .override_by_regexp(
            "verdict|severity",
            [
                model.DynamicConfigValue("mappings", [model.ValueMap(options=coloured)]),
                model.DynamicConfigValue("custom.cellOptions", {"type": "color-text"}),
            ],
        )
        .unit("none")
        .no_value("-")
        .span(span)
        .height(7)
    )
