"""Line charts. The console chooses their points and ranges, and Plotly draws them in the browser."""

from trainwright.webui.charts.figure import Chart as Chart
from trainwright.webui.charts.figure import Series as Series
from trainwright.webui.charts.figure import chart as chart
from trainwright.webui.charts.view import CLOCK as CLOCK
from trainwright.webui.charts.view import ChartView as ChartView
