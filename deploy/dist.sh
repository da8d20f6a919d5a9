#!/bin/sh
# Packages the binaries that `make dist` has built: dist.sh DIR VERSION OS/ARCH...
# DIR/build contains OS/ARCH/tallygate for each platform, and the completion scripts in share.
set -eu
umask 022
output_directory=$1 version=$2
shift 2
staging_directory=$output_directory/build/pack

# print_licenses prints the license and notice files of Go and of every module that the binary for $os and $arch links.
print_licenses() {
	{
		echo "go $(go env GOROOT)"
		GOOS=$os GOARCH=$arch go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' . | sort -u
	} | while read -r module dir; do
		printf '\n==== %s\n\n' "$module"
		find "$dir/" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -exec cat {} +
	done
}

# copy_documentation copies the README, every file that it links to and the licenses into the directory $1.
copy_documentation() {
	cp -R README*.md CHANGELOG.md LICENSE docs examples deploy "$1"
	rm -r "$1/examples/demo" "$1/deploy/debian" "$1/deploy/dist.sh"
	print_licenses >"$1/THIRD-PARTY-LICENSES"
}

build_archive() {
	mkdir -p "$staging_directory/$name"
	cp -R "$binary" "$output_directory/build/share" "$staging_directory/$name"
	copy_documentation "$staging_directory/$name"
	chmod -R go=rX "$staging_directory/$name"
	tar --owner=0 --group=0 --numeric-owner -C "$staging_directory" -czf "$output_directory/$name.tar.gz" "$name"
}

build_debian_package() {
	root=$staging_directory/$name.deb
	doc=$root/usr/share/doc/tallygate
	mkdir -p "$root/DEBIAN" "$root/usr/bin" "$root/etc/tallygate" "$root/lib/systemd/system" \
		"$root/usr/share/lintian/overrides" "$doc"
	cp "$binary" "$root/usr/bin"
	cp -R "$output_directory/build/share" "$root/usr"
	mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"
	cp deploy/debian/tallygate.service "$root/lib/systemd/system"
	cp deploy/debian/environment "$root/etc/tallygate"
	cp internal/cli/starter.yaml "$root/etc/tallygate/topology.yaml"
	copy_documentation "$doc"
	cp deploy/debian/copyright "$doc"
	printf 'tallygate (%s) unstable; urgency=medium\n\n  * See CHANGELOG.md.\n\n -- %s  %s\n' "$version" \
		"$(sed -n 's/^Maintainer: //p' deploy/debian/control)" "$(date -R)" | gzip -9n >"$doc/changelog.gz"
	cp deploy/debian/lintian-overrides "$root/usr/share/lintian/overrides/tallygate"
	(cd "$root" && find usr lib -type f -exec md5sum {} + >DEBIAN/md5sums)
	cp deploy/debian/conffiles deploy/debian/postinst deploy/debian/prerm deploy/debian/postrm "$root/DEBIAN"
	sed "s/@VERSION@/$version/; s/@ARCH@/$arch/; s/@SIZE@/$(du -sk "$root" | cut -f1)/" \
		deploy/debian/control >"$root/DEBIAN/control"
	chmod -R go=rX "$root"
	chmod 600 "$root/etc/tallygate/environment"
	dpkg-deb --root-owner-group -Zgzip --build "$root" "$output_directory/tallygate_${version}_$arch.deb" >/dev/null
}

for platform; do
	os=${platform%/*} arch=${platform#*/}
	name=tallygate_${version}_${os}_$arch binary=$output_directory/build/$platform/tallygate
	build_archive
	if [ "$os" != linux ]; then
		continue
	elif command -v dpkg-deb >/dev/null; then
		build_debian_package
	else
		echo "Skipping the Debian package for $platform: dpkg-deb is not on PATH." >&2
	fi
done
rm -r "$output_directory/build"
cd "$output_directory"
shasum -a 256 tallygate_* | tee SHA256SUMS
