#include "benchmarks/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <ranges>
#include <sstream>

namespace bench {
namespace {

// In pixels. A panel has a plot, with its title above and its axes' labels left and below.
// The first plot, which has the most lines, gets a row to itself.
constexpr int kWidth = 900, kMostColumns = 4, kFirstPlotHeight = 280, kPlotHeight = 130;
constexpr int kLeft = 40, kRight = 26, kAbove = 32, kBelow = 24;
constexpr int kLegendColumns = 4, kLegendRow = 20, kTitleHeight = 30;

constexpr const char* kGrey = "#788088";
constexpr std::array kHalayColours{"#e5484d", "#d9730d", "#d6409f", "#b08800"};
constexpr std::array kPeerColours{"#2f81f7", "#2da44e", "#9a6bdf", "#12a0b0", "#a07c5a"};
// With the colours, these tell lines apart also for a reader who confuses some of them.
constexpr std::array kPeerDashes{"none", "7 3", "9 3 2 3"};

using Names = std::vector<std::string>;
using Strokes = std::map<std::string, std::string>;  // The attributes of each library's lines.

std::string escaped(const std::string& text) {
  std::string result;
  for (const char c : text) {
    switch (c) {
      case '&': result += "&amp;"; break;
      case '<': result += "&lt;"; break;
      case '>': result += "&gt;"; break;
      // XML cannot hold control characters, even escaped.
      default: result += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
  }
  return result;
}

Names in_order_of_appearance(const std::vector<Point>& points, std::string Point::* field) {
  Names names;
  for (const Point& point : points) {
    if (std::ranges::count(names, point.*field) == 0) names.push_back(point.*field);
  }
  return names;
}

bool is_halay(const std::string& library) {
  return library.starts_with("Halay") || library.starts_with("halay");
}

Strokes strokes_of(const Names& libraries) {
  Strokes strokes;
  std::size_t own = 0, peers = 0;
  for (const std::string& library : libraries) {
    std::ostringstream stroke;
    if (library == kReference) {
      stroke << "stroke='" << kGrey << "' stroke-dasharray='2 3'";
    } else if (is_halay(library)) {
      stroke << "stroke='" << kHalayColours[own++ % kHalayColours.size()] << "' stroke-width='2.5'";
    } else {
      stroke << "stroke='" << kPeerColours[peers % kPeerColours.size()] << "' stroke-dasharray='"
             << kPeerDashes[peers % kPeerDashes.size()] << "'";
      ++peers;
    }
    strokes[library] = stroke.str();
  }
  return strokes;
}

double gigabytes_per_second(const Point& point) {
  return static_cast<double>(point.bytes) / point.microseconds / 1e3;
}

// 1, 2 or 5 times a power of ten, of which at most five reach `most`.
double tick_for(double most) {
  const double power = std::pow(10, std::floor(std::log10(most / 5)));
  for (const double factor : {1, 2, 5}) {
    if (5 * factor * power >= most) return factor * power;
  }
  return 10 * power;
}

std::string size_label(int exponent) {
  constexpr std::array kUnits{" B", " KiB", " MiB", " GiB", " TiB", " PiB"};
  return std::to_string(1 << exponent % 10) + kUnits.at(exponent / 10);
}

void draw_text(std::ostream& svg, int x, int y, const std::string& text, const char* attributes) {
  svg << "<text x='" << x << "' y='" << y << "' " << attributes << ">" << escaped(text)
      << "</text>\n";
}

// One collective. Sizes are on a scale of powers of two, and bandwidth on a linear one from 0.
class Panel {
 public:
  Panel(std::vector<Point> points, int plot_width, int plot_height)
      : points_(std::move(points)), width_(plot_width), height_(plot_height) {
    std::ranges::stable_sort(points_, {}, &Point::bytes);
    first_exponent_ = static_cast<int>(std::floor(std::log2(points_.front().bytes)));
    last_exponent_ = static_cast<int>(std::ceil(std::log2(points_.back().bytes)));
    last_exponent_ = std::max(last_exponent_, first_exponent_ + 1);
    double most = 1e-6;
    for (const Point& point : points_) {
      if (point.library != kReference) most = std::max(most, gigabytes_per_second(point));
    }
    tick_ = tick_for(most);
    ticks_ = static_cast<int>(std::ceil(most / tick_));
  }

  void draw(std::ostream& svg, const Names& libraries, const Strokes& strokes) const {
    draw_text(svg, 0, -9, points_.front().collective, "font-weight='bold' font-size='14'");
    draw_axes(svg);
    // An inner svg element cuts off what leaves it.
    svg << "<svg width='" << width_ << "' height='" << height_
        << "' fill='none' stroke-width='1.5' stroke-linejoin='round'>\n";
    for (const std::string& library : std::views::reverse(libraries)) {  // Halay's lie on top.
      draw_line(svg, library, strokes.at(library));
    }
    svg << "</svg>\n";
  }

 private:
  int x_of(double exponent) const {
    const double share = (exponent - first_exponent_) / (last_exponent_ - first_exponent_);
    return static_cast<int>(std::lround(share * width_));
  }

  int y_of(double bandwidth) const {
    const double share = std::min(bandwidth / (tick_ * ticks_), 1e3);
    return static_cast<int>(std::lround((1 - share) * height_));
  }

  void draw_axes(std::ostream& svg) const {
    std::ostringstream grid;
    for (int i = 0; i <= ticks_; ++i) {
      std::ostringstream label;
      label << i * tick_;
      draw_text(svg, -6, y_of(i * tick_) + 4, label.str(), "text-anchor='end'");
      grid << "M0 " << y_of(i * tick_) << "H" << width_;
    }
    const int step = (last_exponent_ - first_exponent_ - 1) / (width_ / 52) + 1;
    for (int exponent = last_exponent_; exponent >= first_exponent_; exponent -= step) {
      draw_text(svg, x_of(exponent), height_ + 16, size_label(exponent), "text-anchor='middle'");
      grid << "M" << x_of(exponent) << " 0V" << height_;
    }
    svg << "<path d='" << grid.str() << "' stroke='" << kGrey << "' opacity='.25'/>\n";
  }

  void draw_line(std::ostream& svg, const std::string& library, const std::string& stroke) const {
    std::ostringstream path;
    int count = 0;
    for (const Point& point : points_) {
      if (point.library != library) continue;
      path << (count++ == 0 ? "M" : "L") << x_of(std::log2(point.bytes)) << ' '
           << y_of(gigabytes_per_second(point));
    }
    if (count == 1) path << "m-6 0h12";  // A single point would not show.
    if (count > 0) svg << "<path d='" << path.str() << "' " << stroke << "/>\n";
  }

  std::vector<Point> points_;
  int width_, height_;
  int first_exponent_, last_exponent_;
  double tick_;
  int ticks_;
};

void draw_legend(std::ostream& svg, const Names& libraries, const Strokes& strokes) {
  for (int i = 0; i < std::ssize(libraries); ++i) {
    const int x = kLeft + i % kLegendColumns * (kWidth - kLeft) / kLegendColumns;
    const int y = kTitleHeight + i / kLegendColumns * kLegendRow + kLegendRow / 2;
    svg << "<g stroke-width='1.5'><path d='M" << x << ' ' << y << "h30' "
        << strokes.at(libraries[i]) << "/></g>";
    draw_text(svg, x + 36, y + 4, libraries[i], "font-size='13'");
  }
}

int rows_for(int count, int columns) {
  return (count + columns - 1) / columns;
}

}  // namespace

std::string chart(const std::string& title, const std::vector<Point>& points) {
  const Names collectives = in_order_of_appearance(points, &Point::collective);
  Names libraries = in_order_of_appearance(points, &Point::library);
  std::ranges::stable_partition(libraries, is_halay);
  const Strokes strokes = strokes_of(libraries);
  const int small_panels = std::max(static_cast<int>(collectives.size()) - 1, 0);
  const int columns = std::clamp(small_panels, 1, kMostColumns);
  const int panel_width = kWidth / columns, panel_height = kAbove + kPlotHeight + kBelow;
  const int legend_rows = rows_for(static_cast<int>(libraries.size()), kLegendColumns);
  const int first_top = kTitleHeight + legend_rows * kLegendRow;
  const int second_top = first_top + kAbove + kFirstPlotHeight + kBelow;
  const int height = second_top + rows_for(small_panels, columns) * panel_height;

  std::ostringstream svg;
  svg << "<svg xmlns='http://www.w3.org/2000/svg' width='" << kWidth << "' height='" << height
      << "' viewBox='0 0 " << kWidth << ' ' << height << "' font-family='sans-serif' "
      << "font-size='11' fill='" << kGrey << "'>\n<title>" << escaped(title) << "</title>\n";
  draw_text(svg, kLeft, 18, title, "font-weight='bold' font-size='15'");
  draw_legend(svg, libraries, strokes);
  for (int i = 0; i < std::ssize(collectives); ++i) {
    std::vector<Point> own;
    std::ranges::copy_if(points, std::back_inserter(own),
                         [&](const Point& point) { return point.collective == collectives[i]; });
    const int x = i == 0 ? 0 : (i - 1) % columns * panel_width;
    const int y = i == 0 ? first_top : second_top + (i - 1) / columns * panel_height;
    const Panel panel(std::move(own), (i == 0 ? kWidth : panel_width) - kLeft - kRight,
                      i == 0 ? kFirstPlotHeight : kPlotHeight);
    svg << "<g transform='translate(" << x + kLeft << ' ' << y + kAbove << ")'>\n";
    panel.draw(svg, libraries, strokes);
    svg << "</g>\n";
  }
  svg << "</svg>\n";
  return svg.str();
}

}  // namespace bench
